"""The gRPC front end. docs/architecture.md says why it has an HTTP/2 server of its own."""
