"""The journal's store: the hash chain, appends, leases, the vault and totals."""
