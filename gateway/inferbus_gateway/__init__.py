"""The gateway: the KServe v2 protocol over HTTP and gRPC, as two codecs over one set of operations.

From the top layer down: multiprocess, server, http and grpc, activity, metrics, fleet, core, access.
"""
