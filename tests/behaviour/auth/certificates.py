"""A private certificate authority for loopback."""

import datetime
import ipaddress
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


class Authority:
    def __init__(self, folder, name="ca", is_plain=False):
        """A plain one has no key usage, like that of `openssl req -x509`."""
        self._folder, self._name = folder, name
        self._key = ec.generate_private_key(ec.SECP256R1())
        signing = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        usage = [] if is_plain else [signing]
        self.file = self._sign(name, self._key, x509.BasicConstraints(ca=True, path_length=None), *usage)

    def issue(self, name, address="127.0.0.1", password=None):
        """Returns the settings that name the certificate and its key."""
        key, key_file = ec.generate_private_key(ec.SECP256R1()), self._folder / f"{name}.key"
        lock = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
        key_file.write_bytes(key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock))
        subject = x509.DNSName(address) if address[0].isalpha() else x509.IPAddress(ipaddress.ip_address(address))
        names = x509.SubjectAlternativeName([subject])
        return {"cert_file": self._sign(name, key, names), "key_file": key_file}

    def trust(self):
        return ssl.create_default_context(cafile=self.file)

    def _sign(self, name, key, *extensions):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            _name(self._name), _name(name), key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        own_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        for extension in (*extensions, own_id, issuer_id):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        file = self._folder / f"{name}.pem"
        file.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
        return file
