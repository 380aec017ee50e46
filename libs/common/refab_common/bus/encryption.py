"""Encrypts messages between two processes, so that no other holder of a bus credential can read them."""

from nacl.public import Box, PrivateKey, PublicKey

from refab_common.contracts.base import Model


class KeyPair:
    """One process's keys for NaCl's public-key encryption. They are never stored. Public keys are hexadecimal text.

    Both methods raise `nacl.exceptions.CryptoError` if the other side's key is not the right one.
    """

    def __init__(self) -> None:
        self._private_key = PrivateKey.generate()
        self.public_key = bytes(self._private_key.public_key).hex()

    def encrypt(self, message: Model, receiver_key: str) -> bytes:
        return bytes(self._box(receiver_key).encrypt(message.model_dump_json().encode()))

    def decrypt(self, data: bytes, sender_key: str) -> bytes:
        return self._box(sender_key).decrypt(data)

    def _box(self, public_key: str) -> Box:
        return Box(self._private_key, PublicKey(bytes.fromhex(public_key)))
