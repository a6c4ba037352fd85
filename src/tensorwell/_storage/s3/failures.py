"""What a failed request means.

obstore's messages quote the server's reply, which can repeat the key and the session token. So only
a status, a code and a few known phrases are taken from them, and its exceptions are never chained.
"""

import re
from typing import NamedTuple

from tensorwell._storage.s3.settings import Settings

_STATUS = re.compile(r"non-2xx status code: ([0-9]{3})")
_CODE = re.compile(r"<Code>([A-Za-z.]{1,64})</Code>")
_KIND = re.compile(r"HttpError \{\s*kind: (\w+)")
_PROVIDER = re.compile(r"<Provider>([\w ]{1,80})</Provider>")
_UNDELETED = re.compile(r"DeleteObjects request failed for key .*\(code: ([A-Za-z.]{1,64})\)")
_UNDELETED_STATUSES = {"AccessDenied": 403, "InternalError": 500, "SlowDown": 503}
_CAUSES = {
    "ConnectionRefused": "the connection was refused",
    "dns error": "its name does not resolve",
    "InvalidCertificate": "its certificate is not trusted; name its authority in ca_bundle",
    "InvalidMessage": "it does not speak TLS",
    "TimedOut": "it did not answer in time",
    "Unreachable": "there is no route to it",
}
_PASSING_CODES = {"BadDigest", "IncompleteBody", "NoSuchUpload", "RequestTimeout"}
_KEY_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "ExpiredToken"}
_REGION_CODES = {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException"}


class Failure(NamedTuple):
    """`status` is 0 where no reply came. `kind` then says how far the request got."""

    status: int
    code: str
    kind: str
    cause: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        text = str(error)
        if provider := _PROVIDER.search(text):
            return cls(0, "", "Provider", provider[1])
        # One reply of 200 lists the keys that could not be deleted, each with a code.
        if undeleted := _UNDELETED.search(text):
            return cls(_UNDELETED_STATUSES.get(undeleted[1], 400), undeleted[1], "", "")
        status, code, kind = ((p.search(text) or ["", ""])[1] for p in (_STATUS, _CODE, _KIND))
        if "BareRedirect" in text:
            status = "301"
        cause = next((words for sign, words in _CAUSES.items() if sign in text), "")
        if not status and not kind:
            cause = f"its reply or the credentials could not be used ({type(error).__name__})"
        return cls(int(status or 0), code, kind, cause or "the connection broke")

    @property
    def is_absent(self) -> bool:
        return self.status == 404 and self.code in ("", "NoSuchKey")

    @property
    def may_pass(self) -> bool:
        """Whether the same request may succeed later."""
        busy = self.status in (0, 408, 409, 429) or (self.status >= 500 and self.status != 501)
        return busy or self.code in _PASSING_CODES

    @property
    def may_have_landed(self) -> bool:
        if self.status:
            return self.status == 408 or (self.status >= 500 and self.status != 501)
        return self.kind not in ("Connect", "Provider")

    def explain(self, settings: Settings) -> str:
        server, reply = settings.server, f"{self.status} {self.code}".strip()
        if self.kind == "Provider":
            return f"the credential_provider {self.cause}. Call it yourself to see why."
        if not self.status:
            return f"{server} is unreachable: {self.cause}. Check the endpoint and the network."
        if self.code == "NoSuchBucket":
            return f"{server} has no bucket {settings.bucket!r}. Check the name, or create it."
        if self.code in _KEY_CODES:
            return f"{server} rejects the credentials ({reply}). Check the key, secret and token."
        if self.code == "RequestTimeTooSkewed":
            return f"{server} answers {reply}. Set this machine's clock."
        if 300 <= self.status < 400 or self.code in _REGION_CODES:
            return f"{server} says that the bucket is in another region ({reply}). Set AWS_REGION."
        if self.status in (401, 403):
            return (
                f"{server} denies access ({reply}). Check the credentials: reading needs "
                "s3:GetObject and s3:ListBucket, and writing s3:PutObject and s3:DeleteObject too."
            )
        if self.may_pass:
            return f"{server} keeps answering {reply}. Try again later, or raise retry_seconds."
        return f"{server} answers {reply}. Check that it is an S3 endpoint, and storage_options."
