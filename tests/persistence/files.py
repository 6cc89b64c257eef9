"""An independent reader and writer of saved files, based only on the documented format."""

import hashlib
import json
import zipfile


def read_manifest(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("manifest.json"))


def list_pool_members(path):
    with zipfile.ZipFile(path) as archive:
        return [name for name in archive.namelist() if name.startswith("pools/")]


def rewrite_archive(path, manifest, compression=zipfile.ZIP_STORED, **replaced):
    """Write the file again with another manifest and members, and a checksum that matches."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.comment = b"rashomon_rep sha256:" + bytes(64)
        for name, content in (members | replaced | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)
    content = path.read_bytes()[:-64]
    path.write_bytes(content + hashlib.sha256(content).hexdigest().encode())
