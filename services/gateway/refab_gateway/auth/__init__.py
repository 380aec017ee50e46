"""Who a caller is and what they may do and see: users, tokens, roles and the hosts that may join the bus."""
