"""A machine's role, from a stand-in for the metadata service in a namespace of its own."""

import sys

import pytest

from harness import TESTS

pytestmark = pytest.mark.engines

SCRIPT = """
import json, os, sys, time, samerun as sr
from servers import Scripted, part_of

slow_lookups, unsigned = int(sys.argv[1]), []
KEYS = {"AccessKeyId": "role", "SecretAccessKey": "hush", "Token": "t"}

def metadata(request):
    global slow_lookups
    if request.command == "PUT":
        slow_lookups -= 1
        time.sleep(1.5 * (slow_lookups >= 0))
    elif "x-aws-ec2-metadata-token" not in request.headers:
        return 401, {}, b""
    keys = json.dumps(KEYS | {"Expiration": "2100-01-01T00:00:00Z"}).encode()
    return 200, {}, keys if request.path.endswith("/word") else b"word"

def bucket(request):
    if "Credential=role/" not in request.headers.get("Authorization", ""):
        unsigned.append(request.path)
        return 403, {}, b""
    return part_of(b"n\\n7\\n", request, {"ETag": '"1"'})

with Scripted(metadata) as role, Scripted(bucket) as s3:
    os.environ.update(AWS_EC2_METADATA_SERVICE_ENDPOINT=role.url, AWS_ENDPOINT_URL=s3.url)
    del os.environ["AWS_EC2_METADATA_DISABLED"]
    print(sr.read("s3://bucket/a.csv")[0], "after", len(unsigned), "unsigned")
"""


@pytest.mark.parametrize(("slow_lookups", "unsigned"), [(1, 0), (99, 1)])
def test_a_role_that_is_slow_to_come_is_used(sandbox, slow_lookups, unsigned):
    output = sandbox.run(sys.executable, "-c", SCRIPT, slow_lookups, env={"PYTHONPATH": str(TESTS)})
    assert output == f"{{'n': 7}} after {unsigned} unsigned\n"
