"""The gateway: the KServe v2 protocol over HTTP and gRPC, as two codecs over one set of operations."""
