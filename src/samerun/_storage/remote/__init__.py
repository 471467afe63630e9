"""Files behind URLs. Each kind of server is a `Store`, and `access` picks one by the URL's scheme.

S3, HTTP and the Hugging Face Hub have stores of their own, and fsspec serves the rest. Why no
library serves all (tried against the tests' servers):

- obstore 0.12 hangs in a child that is forked after the first request, even with a new store, so
  PyTorch's `DataLoader` would hang. It reads no AWS profile and ignores `Retry-After`. Its errors
  carry no headers, so we cannot obey `Retry-After` either, and they quote presigned URLs.
- The file systems of fsspec and s3fs 2026.9 return bytes without the response's headers. So they
  pass on a short response, the whole file for an ignored range, and the new bytes of a rewritten
  file if the server ignores `If-Match`. s3fs's retries ignore `Retry-After` and use the global
  `random`, and its instances fail after a fork.
"""

from samerun._storage.remote.access import list_urls, read_url, write_url

__all__ = ["list_urls", "read_url", "write_url"]
