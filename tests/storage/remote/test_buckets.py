"""Object stores: their rarer answers, and where credentials come from."""

import hashlib
import json
import sys
from itertools import pairwise

import pytest

from kernelcache.entries.run_entries import REMOVALS_PREFIX
from kernelcache.storage.remote.backend import Refusal, RemoteFault
from kernelcache.storage.remote.backends import bucket
from tests.artifacts import entry, key
from tests.processes import run
from tests.servers import AWS, BUCKET, SECRET, Azurite, connect
from tests.storage.remote.mock_cloud import MockCloud

A, B = key("a").id, key("b").id
ROLE = "arn:aws:iam::123456789012:role/kernels"


@pytest.fixture
def cloud(monkeypatch):
    with MockCloud() as started:
        # For every AWS service, and for Google's metadata server, so that no request can leave this machine.
        monkeypatch.setenv("AWS_ENDPOINT_URL", started.endpoint)
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, f"127.0.0.1:{started.server_port}")
        yield started


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(bucket, "BACK_OFFS", (0.001,) * len(bucket.BACK_OFFS))


def test_a_409_is_checked_and_tried_again(cloud, short_pauses):
    remote = connect(cloud.url)
    cloud.errors[:] = [(409, "ConditionalRequestConflict")]
    assert remote.put(A, b"first")
    assert [each.method for each in cloud.requests] == ["PUT", "HEAD", "PUT"]
    cloud.errors[:] = [(409, "ConditionalRequestConflict")]
    assert not remote.put(A, b"second")
    assert remote.get(A) == b"first"


@pytest.mark.parametrize("error", [(400, "RequestTimeout"), (429, "TooManyRequests"), (503, "SlowDown"), (500, "X")])
def test_a_busy_store_is_asked_again_until_it_is_clearly_down(cloud, short_pauses, error):
    remote = connect(cloud.url)
    for request, answer in ((lambda: remote.put(A, b"a"), True), (lambda: remote.get(A), b"a")):
        cloud.errors[:] = [error] * 5
        assert request() == answer
    cloud.errors[:] = [error] * 6
    with pytest.raises(RemoteFault, match=f"cannot be used: {error[1]}"):
        remote.list()


def test_the_pauses_are_real_and_grow(cloud):
    cloud.errors[:] = [(503, "SlowDown")] * 3
    assert connect(cloud.url).put(A, b"a")
    pauses = [later.time - earlier.time for earlier, later in pairwise(cloud.requests)]
    assert [pause >= least for pause, least in zip(pauses, (0.1, 0.2, 0.4), strict=True)] == [True] * 3


def test_a_store_that_stays_busy_costs_a_job_one_timeout_and_is_named(cloud, node, caplog, monkeypatch):
    monkeypatch.setattr(bucket, "BACK_OFFS", (100,))
    cloud.errors[:] = [(503, "SlowDown")]
    assert node(cloud.url, remote_timeout=2).get(key("a")) is None
    assert "did not answer in 2 s, after SlowDown" in caplog.text


def test_a_refusal_is_not_tried_again(cloud):
    cloud.errors[:] = [(403, "AccessDenied")]
    with pytest.raises(Refusal, match="AccessDenied"):
        connect(cloud.url).put(A, b"a")
    assert len(cloud.requests) == 1


@pytest.mark.parametrize("status", [301, 400])
@pytest.mark.parametrize("first", ["get", "put", "list"])
def test_a_bucket_is_followed_to_its_region_once(cloud, status, first):
    cloud.region, cloud.wrong_region_status = "eu-west-1", status
    remote = connect(cloud.url)
    {"get": lambda: remote.get(B), "put": lambda: remote.put(B, b"b"), "list": remote.list}[first]()
    cloud.requests.clear()
    assert remote.put(A, b"a")
    assert remote.get(A) == b"a"
    assert len(cloud.requests) == 2


def test_rm_and_prune_work_without_a_bulk_delete(cloud, folder, node, uploaded, cli, monkeypatch):
    for name in "abc":
        node(cloud.url).insert(entry(name))
    uploaded()
    monkeypatch.setenv("KERNELCACHE_REMOTE", cloud.url)
    cli("rm", "--remote", A)
    assert len([name for name in cloud.objects if REMOVALS_PREFIX not in name]) == 2
    cli("prune", "--remote", "--older-than", "1d")
    assert [REMOVALS_PREFIX in name for name in cloud.objects] == [True]


def signer(cloud, home):
    """Stores an entry from a new process, and returns the id of the key that signed for it."""
    env = {"KERNELCACHE_REMOTE": f"s3://{BUCKET}", "HOME": home, "AWS_REGION": "us-east-1"}
    assert run("kc.Cache().get_or_compile(key('a'), bytes)", env=env) == (None, "")
    assert len(cloud.objects) == 1
    (key_id,) = {each.key_id for each in cloud.requests}
    return key_id


def test_a_role_profile(cloud, folder, tmp_path, monkeypatch):
    (tmp_path / "aws-config").write_text(f"[profile ci]\nrole_arn = {ROLE}\nsource_profile = me\n")
    keys = f"\ufeff[me]\r\naws_access_key_id = MINE\r\naws_secret_access_key = {SECRET}\r\n"
    (tmp_path / "aws-credentials").write_bytes(keys.encode())
    monkeypatch.setenv("AWS_PROFILE", "ci\r")
    assert signer(cloud, tmp_path) == "AssumeRole1"


def test_a_single_sign_on_profile(cloud, folder, tmp_path):
    profile = "[default]\nsso_session = team\nsso_account_id = 123456789012\nsso_role_name = kernels\n"
    session = f"[sso-session team]\nsso_region = us-east-1\nsso_start_url = {cloud.endpoint}/start\n"
    (tmp_path / "aws-config").write_text(profile + session)
    with pytest.raises(RemoteFault, match=r"(?i)sso"):
        connect(f"s3://{BUCKET}").list()
    (tmp_path / ".aws/sso/cache").mkdir(parents=True)
    token = {"accessToken": "dummy", "expiresAt": "2999-01-01T00:00:00Z"}
    (tmp_path / f".aws/sso/cache/{hashlib.sha1(b'team').hexdigest()}.json").write_text(json.dumps(token))
    assert signer(cloud, tmp_path) == "SSO1"


def test_a_web_identity_a_program_and_a_container_in_the_order_of_the_aws_cli(cloud, tmp_path, monkeypatch):
    def key_id():
        connect(f"s3://{BUCKET}").get(A)
        return cloud.requests[-1].key_id

    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{cloud.endpoint}/container")
    assert key_id() == "CONTAINER1"
    (tmp_path / "keys.py").write_text(
        f"print({json.dumps({'Version': 1, 'AccessKeyId': 'PROGRAM', 'SecretAccessKey': 's'})!r})"
    )
    (tmp_path / "aws-config").write_text(f"[default]\ncredential_process = {sys.executable} {tmp_path}/keys.py\n")
    assert key_id() == "PROGRAM"
    (tmp_path / "token").write_text("dummy")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", ROLE)
    assert key_id() == "AssumeRoleWithWebIdentity2"


@pytest.mark.parametrize("seconds_valid, is_renewed", [(3600, False), (60, True)])
def test_credentials_are_renewed_only_before_they_expire(cloud, monkeypatch, seconds_valid, is_renewed):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{cloud.endpoint}/container")
    cloud.seconds_valid = seconds_valid
    remote = connect(f"s3://{BUCKET}")
    remote.put(A, b"a")
    remote.get(A)
    assert (cloud.requests[0].key_id != cloud.requests[1].key_id) == is_renewed


def test_a_broken_settings_file_is_named_and_not_quoted(cloud, tmp_path):
    (tmp_path / "aws-credentials").write_text(f"aws_secret_access_key = {SECRET}\n")
    with pytest.raises(RemoteFault, match="aws-credentials is not a valid") as caught:
        connect(f"s3://{BUCKET}")
    assert SECRET not in str(caught.value)


def test_with_keys_at_hand_botocore_is_not_imported(cloud, folder):
    code = "kc.Cache().get(key('a')); print(json.dumps(['obstore' in sys.modules, 'botocore' in sys.modules]))"
    assert run(code, env={"KERNELCACHE_REMOTE": cloud.url}) == ([True, False], "")


DOMAIN = "objects.localhost"
VIRTUAL = "s3 =\n    addressing_style = virtual\n"


@pytest.fixture
def virtual_hosts(cloud, monkeypatch):
    cloud.domain = DOMAIN
    for name in ("AWS_ENDPOINT_URL", "NO_PROXY", "no_proxy", "ALL_PROXY", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy"):
        monkeypatch.setenv(name, cloud.endpoint)
    for name, value in AWS.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    "config, query",
    [
        (f"[default]\nendpoint_url = http://{DOMAIN}\n{VIRTUAL}", ""),
        (f"\ufeff[default]\r\nendpoint_url=http://{DOMAIN}/\r\nS3 =\r\n\tAddressing_Style= Virtual \r\n", ""),
        (f"[default]\nservices = cw\n{VIRTUAL}[services cw]\ns3 =\n  endpoint_url = http://{DOMAIN}\n", ""),
        (f"[default]\nservices = cw\n[services cw]\n{VIRTUAL}    endpoint_url = http://{DOMAIN}\n", ""),
        (f"[default]\n{VIRTUAL}", f"?endpoint=http://{DOMAIN}"),
        ("", f"?endpoint=http://{DOMAIN}&addressing_style=virtual"),
    ],
)
def test_the_bucket_goes_in_the_hosts_name_if_the_profile_says_so(cloud, virtual_hosts, tmp_path, config, query):
    (tmp_path / "aws-config").write_bytes(config.encode())
    remote = connect(f"s3://{BUCKET}/team{query}")
    assert remote.put(A, b"a")
    assert list(cloud.objects) == [f"team/kc-v2/shared/{A[:2]}/{A}.kce"]
    assert (remote.get(A), remote.get(B), [each.id for each in remote.list()]) == (b"a", None, [A])
    remote.remove([A])
    assert not cloud.objects


def test_a_virtual_host_is_followed_to_its_region(cloud, virtual_hosts):
    cloud.region = "US-EAST-04A"
    assert connect(f"s3://{BUCKET}?endpoint=http://{DOMAIN}&addressing_style=virtual").put(A, b"a")


@pytest.mark.parametrize("style", ["path", "auto", "virtaul"])
def test_a_style_that_the_store_does_not_take_or_that_is_mistyped_is_named(virtual_hosts, tmp_path, style):
    (tmp_path / "aws-config").write_text(f"[default]\n{VIRTUAL}")
    with pytest.raises(RemoteFault, match="addressing_style"):
        connect(f"s3://{BUCKET}?endpoint=http://{DOMAIN}&addressing_style={style}").get(A)


def test_an_address_has_no_virtual_hosts(cloud, tmp_path):
    (tmp_path / "aws-config").write_text(f"[default]\n{VIRTUAL}")
    assert connect(cloud.url).put(A, b"a")


@pytest.fixture
def federated(cloud, tmp_path, monkeypatch):
    """Writes an external account's file, as `gcloud iam workload-identity-pools create-cred-config` does."""
    (tmp_path / "oidc").write_text("from-the-cluster")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))

    def write(**changes):
        account = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/gpus/providers/k8s",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{cloud.endpoint}/google/token",
            "credential_source": {"file": str(tmp_path / "oidc")},
        }
        (tmp_path / "account.json").write_text(json.dumps(account | changes), encoding="utf-8-sig")
        return f"gs://{BUCKET}/team?endpoint={cloud.endpoint}"

    return write


def tokens_sent(cloud):
    return [each.headers["authorization"].removeprefix("Bearer ") for each in cloud.requests]


def test_jobs_share_an_entry_through_gs_with_an_external_account(cloud, federated, folder, tmp_path):
    code = "kc.Cache().get_or_compile(key('a'), bytes); print(kc.stats().remote_hits)"
    for hits in (0, 1):
        env = {"KERNELCACHE_REMOTE": federated(), "KERNELCACHE_DIR": tmp_path / f"node{hits}"}
        assert run(code, env=env) == (hits, "")
    assert set(tokens_sent(cloud)) == {"federated1", "federated2"}
    assert cloud.exchanges[0]["grant_type"] == "urn:ietf:params:oauth:grant-type:token-exchange"
    assert cloud.exchanges[0]["subject_token"] == "from-the-cluster"


def test_a_token_that_expires_is_renewed_from_the_workloads_latest_one(cloud, federated, tmp_path):
    cloud.seconds_valid = 10
    remote = connect(federated())
    remote.put(A, b"a")
    (tmp_path / "oidc").write_text("rotated")
    assert remote.get(A) == b"a"
    assert tokens_sent(cloud) == ["federated1", "federated2"]
    assert cloud.exchanges[-1]["subject_token"] == "rotated"


def test_an_external_account_may_impersonate_a_service_account(cloud, federated, certificate, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate[0]))
    with MockCloud(certificate) as iam:
        account = f"{iam.endpoint}/google/serviceAccounts/ci@example.iam.gserviceaccount.com:generateAccessToken"
        assert connect(federated(service_account_impersonation_url=account)).put(A, b"a")
    assert tokens_sent(cloud) == ["impersonated-by-federated1"]


def test_an_external_account_may_be_a_persons_in_gclouds_file(cloud, federated, tmp_path, monkeypatch):
    url = federated(type="external_account_authorized_user", refresh_token="r", client_id="i", client_secret="s")
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    (tmp_path / "account.json").rename(tmp_path / "application_default_credentials.json")
    assert connect(url).put(A, b"a")
    assert tokens_sent(cloud) == ["federated1"]


def test_an_external_account_that_fails_names_its_cause(federated, tmp_path, monkeypatch):
    def fault(url):
        with pytest.raises(RemoteFault) as caught:
            connect(url).get(A)
        return str(caught.value)

    assert "no valid external account" in fault(federated(credential_source=None))
    assert "not found" in fault(federated(credential_source={"file": str(tmp_path / "missing")}))
    (tmp_path / "oidc").write_text("expired")
    assert "invalid_grant" in fault(federated())
    monkeypatch.setitem(sys.modules, "google.auth.transport.requests", None)
    assert "kernelcache[gcs]" in fault(federated())


def test_gs_speaks_googles_protocol_to_its_endpoint(cloud, monkeypatch):
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "dummy")
    remote = connect(f"gs://{BUCKET}/team?endpoint={cloud.endpoint}")
    assert [remote.put(A, b"first"), remote.put(A, b"second")] == [True, False]
    assert cloud.requests[0].headers["x-goog-if-generation-match"] == "0"
    assert cloud.requests[0].headers["authorization"] == "Bearer dummy"
    assert (remote.get(A), remote.get(B)) == (b"first", None)
    assert [each.id for each in remote.list()] == [A]
    remote.remove([A, B])
    assert not cloud.objects


@pytest.mark.slow
def test_azure_takes_the_usual_variables_and_names_what_is_wrong(running, monkeypatch):
    server = running("azure")
    with pytest.raises(RemoteFault, match="needs a storage account"):
        connect(f"az://{BUCKET}?endpoint={server.endpoint}")
    text = f"AccountName={Azurite.ACCOUNT};AccountKey={Azurite.KEY};BlobEndpoint={server.endpoint}/;\r"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    assert connect(f"az://{BUCKET}/usual").put(A, b"a")
    with pytest.raises(Refusal, match="ContainerNotFound"):
        connect("az://no-such-container").get(A)
    monkeypatch.setenv("AZURE_STORAGE_KEY", "d3Jvbmc=")
    with pytest.raises(Refusal, match=r"Auth\w+") as caught:
        connect(f"az://{BUCKET}/usual").get(A)
    assert "d3Jvbmc" not in str(caught.value)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "d3Jvbmc=")
    assert connect(server.fresh_url()).put(A, b"a")


@pytest.mark.parametrize(
    "url, cause",
    [
        ("gs://me:pw@b?endpoint=http://127.0.0.1:1", "takes no credentials"),
        ("gs://b?endpoint=http://127.0.0.1:1&region=x", "no option but endpoint"),
        ("az://me:cHc=@c?endpoint=ftp://127.0.0.1", "endpoint must be"),
    ],
)
def test_a_bad_url_names_its_fault(url, cause):
    with pytest.raises(RemoteFault, match=cause):
        connect(url)
