"""Values to bytes and back. `Codec` takes every step; each step can also be used alone."""

from chervil.codec.compression import compress, decompress
from chervil.codec.crypto import Cipher, Context, Keys, Signer
from chervil.codec.envelope import Codec
from chervil.codec.json import register_type
from chervil.codec.serializers import AllowList, Serializer, find_serializer, register, unregister

__all__ = [
    "AllowList",
    "Cipher",
    "Codec",
    "Context",
    "Keys",
    "Serializer",
    "Signer",
    "compress",
    "decompress",
    "find_serializer",
    "register",
    "register_type",
    "unregister",
]
