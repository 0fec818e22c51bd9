"""Masks that cancel in the sum over all sites. This is all the cryptography of secure aggregation.

1. For each run a site draws an X25519 key, and signs it with the key of its certificate.
2. It checks every other site's signed key, and derives one secret with each.
3. For each sum, a pair's secret and the digest of all that was asked give a ChaCha20 stream. The later site of the pair
   adds it, and the earlier one subtracts it. Sites that were asked different things have masks that do not cancel.
4. Two vectors under one mask would give away their difference, so a site notes what it has answered before it sends.

Nobody outside the project has reviewed it. docs/reference/secure-aggregation.md has the limits.
"""

import hashlib
import json
from dataclasses import asdict
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, hmac, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from easyfl_ext.deploy.answered import Answered
from easyfl_ext.deploy.identity import Identity
from easyfl_ext.deploy.protocol import SignedKey, Terms
from easyfl_ext.messages import MessageError
from easyfl_ext.storage.files import PRIVATE, sync_folder, write_atomically, writing
from easyfl_ext.sums.fixed_point import Vector

_SIGNED, _PAIR = "easyfl_ext: a site's key for masks, 1", "easyfl_ext: a pair's secret for masks, 1"
_PSS = padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH)


def offer_key(folder: Path, site: str, identity: Identity, terms: Terms) -> SignedKey:
    """The site's key for this run, which is the same however often it is asked for."""
    if not (file := folder / f"{terms.run}.key").exists():
        with writing(folder):
            folder.mkdir(mode=0o700, exist_ok=True)
            sync_folder(folder.parent)
        write_atomically(file, X25519PrivateKey.generate().private_bytes_raw(), mode=PRIVATE)
    public = X25519PrivateKey.from_private_bytes(file.read_bytes()).public_key().public_bytes_raw().hex()
    signer = serialization.load_pem_private_key(identity.key.read_bytes(), None)
    statement = _joined(_SIGNED, terms.run, site, terms.sites, public)
    if isinstance(signer, rsa.RSAPrivateKey):
        signature = signer.sign(statement, _PSS, hashes.SHA256())
    elif isinstance(signer, ec.EllipticCurvePrivateKey):
        signature = signer.sign(statement, ec.ECDSA(hashes.SHA256()))
    else:
        raise MessageError("the site's certificate has a key that is neither RSA nor EC")
    return SignedKey(identity.certificate.read_text(encoding="ascii"), public, signature.hex())


class Masks:
    """One site's, in one run. The caller has checked `terms.sites` against the members that the site knows."""

    def __init__(self, folder: Path, site: str, identity: Identity, terms: Terms) -> None:
        if list(terms.keys) != terms.sites or not (file := folder / f"{terms.run}.key").exists():
            raise MessageError("the keys for masks are not those that were agreed on, or the site has lost its own")
        private = X25519PrivateKey.from_private_bytes(file.read_bytes())
        if terms.keys[site].public != private.public_key().public_bytes_raw().hex():
            raise MessageError("it has another key for this site than the site has made")
        self.answered = Answered(folder / f"{terms.run}.answered")
        # Once only, since a run may outlast the certificates that it began with.
        if "keys" not in self.answered:
            for other in terms.sites:
                _verify(other, terms, identity)
        keys = hashlib.sha256(_joined({name: asdict(key) for name, key in terms.keys.items()})).hexdigest()
        if self.answered.first("keys", keys) != keys:
            raise MessageError("its keys for masks are not those that the run began with")
        self._pairs = []
        for other in (other for other in terms.sites if other != site):
            pair = [(name, terms.keys[name].public) for name in terms.sites if name in (site, other)]
            shared = private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(terms.keys[other].public)))
            secret = HKDF(hashes.SHA256(), 32, salt=None, info=_joined(_PAIR, terms.run, pair)).derive(shared)
            self._pairs.append((secret, pair[0][0] == site))

    def hide(self, vector: Vector, asked: bytes, content: str) -> None:
        """Mask a vector in place. `asked` is the digest of the request, and `content` that of the vector's values."""
        if self.answered.first(asked.hex(), content) != content:
            raise MessageError("the site has put other values under these masks before")
        self.answered.sync()
        for secret, is_earlier in self._pairs:
            (key := hmac.HMAC(secret, hashes.SHA256())).update(asked)
            # Each key makes one stream, so the nonce can be zero.
            stream = Cipher(algorithms.ChaCha20(key.finalize(), bytes(16)), mode=None).encryptor()
            vector.add_mask(partial(_read, stream), subtracts=is_earlier)


def _read(stream: CipherContext, size: int) -> bytes:
    return stream.update(bytes(size))


def _verify(site: str, terms: Terms, identity: Identity) -> None:
    signed, root = terms.keys[site], x509.load_pem_x509_certificate(identity.root.read_bytes())
    try:
        certificate = x509.load_pem_x509_certificate(signed.certificate.encode())
        certificate.verify_directly_issued_by(root)
        names = [name.value for name in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)]
        is_in_date = certificate.not_valid_before_utc <= datetime.now(timezone.utc) <= certificate.not_valid_after_utc
        statement, key = _joined(_SIGNED, terms.run, site, terms.sites, signed.public), certificate.public_key()
        if names == [site] and is_in_date and isinstance(key, rsa.RSAPublicKey):
            return key.verify(bytes.fromhex(signed.signature), statement, _PSS, hashes.SHA256())
        if names == [site] and is_in_date and isinstance(key, ec.EllipticCurvePublicKey):
            return key.verify(bytes.fromhex(signed.signature), statement, ec.ECDSA(hashes.SHA256()))
    except (InvalidSignature, ValueError, TypeError):
        pass
    raise MessageError(f"its key for '{site}' is not signed by that site, for this run, under a valid certificate")


def _joined(*parts: object) -> bytes:
    return json.dumps(parts).encode()
