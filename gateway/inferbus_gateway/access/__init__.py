"""Who a caller is and what it may do: keys, tokens, roles, tenants' limits and audit records."""
