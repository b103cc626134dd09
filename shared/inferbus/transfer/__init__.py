"""Who owns a large tensor's memory, and how it reaches a reader."""
