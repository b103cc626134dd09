"""The marks that a cluster has had keys. Each is enough to close a gateway, and they are lost in different ways."""

# In Redis. Workers keep orders too, and put them back after a wipe.
ORDER = "keys-required"
# In JetStream's files. It holds no message: that it exists is the mark, which only the operator's user can delete.
STREAM = "inferbus_keys_required_v1"
