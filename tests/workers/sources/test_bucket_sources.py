import base64
import hashlib
import json
import os

import pytest

from inferbus.system.errors import LoadError, SetupError
from inferbus_workers.repository.addresses import read_address
from inferbus_workers.sources import bucket
from inferbus_workers.sources.bucket_client import BucketClient
from inferbus_workers.sources.cache import ModelCache
from inferbus_workers.sources.credentials import settings_for
from kit.buckets import CLOUD_VARIABLES, KEYS, MockCloud

MODEL = {"m/config.pbtxt": b"config", "m/1/model.bin": b"one", "m/2/model.bin": b"two", "m/2/more.bin": b"more"}


@pytest.fixture
def cloud(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(CLOUD_VARIABLES)]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(bucket, "QUIET_S", 0)
    with MockCloud() as server:
        variables = {"GOOGLE_BASE_URL": server.url, "GOOGLE_BEARER_TOKEN": "dummy", "AWS_ENDPOINT_URL": server.url}
        variables |= {"AZURE_STORAGE_ENDPOINT": server.url, "AZURE_STORAGE_KEY": base64.b64encode(b"dummy").decode()}
        for name, value in (variables | KEYS | {"HOME": str(tmp_path)}).items():
            monkeypatch.setenv(name, value)
        server.objects = {f"in/{key}": data for key, data in MODEL.items()}
        yield server


def source_at(address, tmp_path):
    return bucket.BucketSource(BucketClient(read_address(address), False), ModelCache(tmp_path / "cache", 2**30))


def contents(checkout):
    return {str(x.relative_to(checkout.folder.parent)): x.read_bytes() for x in checkout.folder.rglob("*.*")}


@pytest.mark.parametrize(
    ("address", "signature"),
    [("s3://models/in", "AWS4-HMAC"), ("gs://models/in", "Bearer dummy"), ("as://acct/models/in", "SharedKey acct:")],
)
async def test_each_cloud_gives_the_versions_that_are_asked_for_and_only_once(cloud, tmp_path, address, signature):
    cloud.objects |= {"in/m/": b"", "in/m/3/": b"", "in/README": b"no model", "inn/other/1/x": b"beside it"}
    artifacts = await source_at(address, tmp_path).scan()
    assert list(artifacts) == ["m"]
    outline = await artifacts["m"].outline()
    assert sorted(each.name for each in outline.folder.iterdir() if each.is_dir()) == ["1", "2", "3"]
    assert cloud.reads == ["in/m/config.pbtxt"]
    assert contents(await artifacts["m"].fetch([2])) == {key: data for key, data in MODEL.items() if "/1/" not in key}
    again = await source_at(address, tmp_path).scan()
    assert contents(await again["m"].fetch()) == MODEL
    assert sorted(cloud.reads) == sorted(f"in/{key}" for key in MODEL)
    assert cloud.signatures and all(each.startswith(signature) for each in cloud.signatures)


async def test_a_model_is_not_offered_anew_while_its_objects_keep_changing(cloud, tmp_path, monkeypatch):
    async def copy_more(_):
        cloud.objects[f"in/m/2/{len(cloud.objects)}.bin"] = b"part"

    source = source_at("s3://models/in", tmp_path)
    before = await source.scan()
    await copy_more(0)
    with monkeypatch.context() as patch:
        patch.setattr(bucket.asyncio, "sleep", copy_more)
        assert await source.scan() == before
    after = (await source.scan())["m"]
    assert await after.stamp(1) == await before["m"].stamp(1) and await after.stamp(2) != await before["m"].stamp(2)
    assert (await before["m"].fetch([1])).folder.is_dir()


@pytest.mark.parametrize("changed", ["in/m/2/more.bin", "in/m/config.pbtxt", "in/m/2/new.bin"])
async def test_a_model_that_changes_while_it_is_fetched_is_refused(cloud, tmp_path, changed):
    artifact = (await source_at("s3://models/in", tmp_path).scan())["m"]
    cloud.before_read = lambda key: key.endswith("more.bin") and cloud.objects.update({changed: b"else"})
    with pytest.raises(LoadError, match="cannot fetch s3://models/in/m"):
        await artifact.fetch([2])
    assert artifact.stalled


async def test_a_list_of_checksums_holds_a_model_back_until_all_of_it_is_there(cloud, tmp_path):
    lines = [f"{hashlib.sha256(data).hexdigest().upper()} *./{key[2:]}\r\n" for key, data in MODEL.items()]
    cloud.objects["in/m/inferbus.sha256"] = "".join(lines).encode("utf-8-sig")
    source = source_at("s3://models/in", tmp_path)
    del cloud.objects["in/m/2/more.bin"]
    with pytest.raises(LoadError, match=r"sha256:4: '2/more\.bin' is missing"):
        await (await source.scan())["m"].fetch([2])
    cloud.objects["in/m/2/more.bin"] = b"old"
    with pytest.raises(LoadError, match=r"'2/more\.bin' differs"):
        await (await source.scan())["m"].fetch([2])
    cloud.objects["in/m/2/more.bin"] = b"more"
    assert contents(await (await source.scan())["m"].fetch([2]))["m/2/more.bin"] == b"more"


async def test_the_host_in_an_address_wins_over_the_variables(cloud, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", cloud.url)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    with MockCloud() as other:
        other.objects = {"elsewhere/1/x": b"x"}
        assert list(await source_at(f"s3://{other.url}/models", tmp_path).scan()) == ["elsewhere"]
        assert all("/eu-west-1/" in each for each in other.signatures)


@pytest.mark.parametrize("address", ["s3://models/in", "gs://models/in", "as://acct/models/in"])
def test_with_no_credentials_a_bucket_is_read_anonymously_unless_told_otherwise(address, tmp_path):
    variables = {"HOME": str(tmp_path), "AWS_ACCESS_KEY_ID": "half", "AZURE_CLIENT_ID": "half"}
    assert settings_for(read_address(address), variables, False)["skip_signature"]
    assert "skip_signature" not in settings_for(read_address(address), variables, True)


@pytest.mark.parametrize(
    ("address", "status"),
    [("s3://models/in", 403), ("gs://models/in", 401), ("as://acct/models/in", 404), ("as://acct/models/in", 409)],
)
async def test_the_refusal_of_an_anonymous_read_names_the_flag(cloud, tmp_path, monkeypatch, address, status):
    for name in (*KEYS, "GOOGLE_BEARER_TOKEN", "AZURE_STORAGE_KEY"):
        monkeypatch.delenv(name)
    cloud.refusal = status
    with pytest.raises(SetupError, match=r"read anonymously.*--cloud-identity"):
        await source_at(address, tmp_path).scan()


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("s3://b", ("b", "", "", "")),
        ("S3://b.c//p//q/", ("b.c", "p/q", "", "")),
        ("s3://host:9000/b/p", ("b", "p", "http://host:9000", "")),
        ("s3://https://h.example:443/b/p", ("b", "p", "https://h.example:443", "")),
        ("s3://https://h.example/b", ("b", "", "https://h.example", "")),
        ("s3://[::1]:9000/b", ("b", "", "http://[::1]:9000", "")),
        ("gs://b/p:1", ("b", "p:1", "", "")),
        ("as://acct.blob.core.windows.net/c/p", ("c", "p", "", "acct")),
    ],
)
def test_addresses_are_read_as_triton_reads_them(text, parts):
    assert read_address(text)[2:] == parts


@pytest.mark.parametrize("text", ["s3://", "s3://host:9000", "as://acct", "ftp://h/p", "s3://key:secret@host:1/b"])
def test_a_wrong_address_is_refused_with_the_right_forms(text):
    with pytest.raises(SetupError, match="gs://BUCKET/PATH") as refusal:
        read_address(text)
    assert "secret" not in str(refusal.value)


def test_credentials_come_from_tritons_file_then_variables_then_the_aws_profile(tmp_path):
    def found(address, **variables):
        return settings_for(read_address(address), {"HOME": str(tmp_path), **variables}, False)

    (tmp_path / ".aws").mkdir()
    profiles = (f"[{x}]\r\nAWS_ACCESS_KEY_ID = {x}\r\naws_secret_access_key = 1%\r\n" for x in ("default", "work"))
    (tmp_path / ".aws/credentials").write_text("".join(profiles), "utf-8-sig")
    (tmp_path / ".aws/config").write_text("[profile work]\nregion = eu-west-1\n")
    s3 = {"": {"key_id": "any", "secret_key": "s"}, "s3://b/p": {"key_id": "", "profile": "work"}}
    azure = {"as://acct": {"account_str": "other", "account_key": "k"}}
    (file := tmp_path / "cloud.json").write_text(json.dumps({"s3": s3, "gs": {"": "key.json"}, "as": azure}))
    listed = KEYS | {"TRITON_CLOUD_CREDENTIAL_PATH": str(file)}

    assert found("s3://b")["access_key_id"] == "default"
    assert found("s3://b", AWS_PROFILE="work", **KEYS)["access_key_id"] == "dummy"
    assert found("s3://b", **listed)["access_key_id"] == "any"
    assert found("s3://b/p/q", **listed) == {"access_key_id": "work", "secret_access_key": "1%", "region": "eu-west-1"}
    assert found("gs://b", **listed) == {"application_credentials": "key.json"}
    assert found("as://acct/c", **listed) == {"account_name": "other", "account_key": "k"}
    with pytest.raises(SetupError, match="has nothing for as://second/c"):
        found("as://second/c", **listed)
    file.write_text('{"s3": {"": "key"}}')
    with pytest.raises(SetupError, match="an object of strings"):
        found("s3://b", **listed)
