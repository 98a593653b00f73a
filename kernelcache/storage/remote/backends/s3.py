"""S3, or any object store that speaks its protocol and honours conditional writes."""

import os
import re
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from obstore.store import S3Store

from kernelcache.settings.address import Address
from kernelcache.storage.remote import progress
from kernelcache.storage.remote.backend import Refusal, RemoteFault
from kernelcache.storage.remote.backends.aws import AwsSettings
from kernelcache.storage.remote.backends.bucket import BucketRemote, code_of, connect_to, status_of
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from urllib import error as urllib_error
    from urllib import request as urllib_request
else:
    urllib_error = late("urllib.error")
    urllib_request = late("urllib.request")

_OTHER_REGION_CODES = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "PermanentRedirect")


class S3Remote(BucketRemote):
    """A remote in an S3 bucket."""

    def __init__(self, address: Address, socket_timeout: float) -> None:
        super().__init__(address, socket_timeout)
        with self.faults():
            self._aws = AwsSettings(address, socket_timeout)
        self._region = self._aws.region

    def configuration(self) -> dict[str, str]:
        """Returns obstore's configuration, with credentials that are good now."""
        endpoint = self._aws.endpoint
        # obstore would let AWS_ENDPOINT_URL_S3 win over the endpoint that it is given.
        place = {"region": self._region, "endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
        place["virtual_hosted_style_request"] = "true" if self._aws.is_virtual else ""
        return {name: text for name, text in (place | self._aws.credentials()).items() if text}

    def make_store(self, configuration: Any, **options: Any) -> Any:
        """Makes obstore's client."""
        has_only_keys = "access_key_id" in configuration and "session_token" not in configuration
        if has_only_keys and "AWS_SESSION_TOKEN" in os.environ:
            # Without a provider, obstore would add that token to keys that it does not belong to.
            keys = {name: configuration[name] for name in ("access_key_id", "secret_access_key")}
            options["credential_provider"] = lambda: keys | {"token": None, "expires_at": None}
        return S3Store(self.address.host, config=configuration, **options)

    def mend(self, error: Exception) -> bool:
        """Moves to the bucket's own region, if the request went to another."""
        if not _may_be_in_another_region(error):
            return False
        # Making the next client, and its connection, starts from here.
        progress.moved(extra_seconds=self.socket_timeout)
        named = re.search(r"<Region>([\w-]+)</Region>", str(error))
        region = named[1] if named else self._ask_for_region()
        progress.moved()
        if region:
            self._region = region
        return bool(region)

    def remove(self, entry_ids: Collection[str]) -> None:
        """Removes entries: a thousand objects a request, where the store can do that."""
        names = [*map(self.object_name, entry_ids)]
        try:
            self.retrying(lambda: self.store().delete(names))
        except RemoteFault:
            # Stores that cannot, such as Google's, each say so in a way of their own. Any other fault comes again.
            super().remove(entry_ids)

    def cause(self, error: BaseException) -> tuple[type[RemoteFault], str]:
        """Names the way out for a bucket whose region could not be learnt."""
        if _is_redirect(error):
            return Refusal, "the bucket is in another region; set AWS_REGION"
        if code_of(error) == "PathStyleRequestNotAllowed":
            return Refusal, "it takes no bucket in the path; set addressing_style to virtual in the AWS profile"
        return super().cause(error)

    def _ask_for_region(self) -> str:
        """Reads the header that S3 puts on any answer about a bucket, even a refusal. obstore does not pass it on."""
        endpoint = self._aws.endpoint or f"https://s3.{self._region or 'us-east-1'}.amazonaws.com"
        path = "" if self._aws.is_virtual and self._aws.endpoint else self.address.host
        question = urllib_request.Request(f"{endpoint.rstrip('/')}/{path}", method="HEAD")
        try:
            answer = urllib_request.build_opener().open(question, timeout=self.socket_timeout)
        except urllib_error.HTTPError as refusal:
            answer = refusal
        with answer:
            region: str = answer.headers.get("x-amz-bucket-region", "")
        return region if re.fullmatch(r"[\w-]+", region) else ""


def _is_redirect(error: BaseException) -> bool:
    return "redirect" in str(error).partition("\n")[0].lower().rpartition(" - ")[2] or status_of(error) == 301


def _may_be_in_another_region(error: Exception) -> bool:
    # An answer to HEAD has no body to hold a code.
    is_bare_400 = status_of(error) == 400 and not code_of(error)
    return _is_redirect(error) or code_of(error) in _OTHER_REGION_CODES or is_bare_400


connect = partial(connect_to, S3Remote)
