"""What `Client` and `AsyncClient` share: the routes, bodies and replies of the methods that both have.

Nothing here sends a request. Most functions are an `Operation`, which a client performs with its own transport.
"""
