"""The flags and variables of servers, and those that several tools share. A tool's own flags are in its module."""
