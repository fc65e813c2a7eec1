from chervil.client.backend import Backend as Client

__all__ = ["Client"]
