"""The one file that a user sends: every log, without what would identify them or their machine."""

import io
import os
import pwd
import re
import socket
import tarfile
import time
from collections.abc import Mapping
from pathlib import Path


def private_patterns(folders: Mapping[str, object]) -> list[tuple[str, str]]:
    """`folders` names the ones that lead to this user's files."""
    paths = {str(path): name for name, path in {"home": Path.home(), **folders}.items()}
    patterns = [
        (rf"(?<![\w.>]){re.escape(path)}(?![\w.-])", f"<{paths[path]}>")
        for path in sorted(paths, key=len, reverse=True)
        if path not in ("/", "/usr")
    ]
    users = {entry.pw_name for entry in pwd.getpwall() if entry.pw_uid == os.getuid()}
    for user in map(re.escape, filter(None, users | {os.environ.get("USER", "")})):
        patterns.append((rf"(?<=[/_]){user}\b|\b{user}(?=@)", "<user>"))
    host = socket.gethostname()
    for name in (host, host.partition(".")[0]):
        patterns.append((rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<host>"))
    patterns.append((r"\b(GPU|MIG)-[0-9a-f-]{36}", "<card>"))
    patterns.append((r"[0-9a-f]*[.:][0-9a-f.:]+(%\w+)?(?=<\d+>)", "<address>"))  # NCCL's form
    return patterns


class Archive:
    def __init__(self, folder: Path, private_folders: Mapping[str, object]) -> None:
        self.name = time.strftime("gpu-check-%Y%m%d-%H%M%S", time.gmtime())
        self.path = folder / f"{self.name}.tar.gz"
        self._patterns = private_patterns(private_folders)

    def write(self, logs: Path) -> None:
        """Replaces it whole, so that a kill at any moment leaves the last one."""
        part = self.path.with_suffix(".part")
        with tarfile.open(part, "w:gz", compresslevel=6) as archive:
            for path in sorted(logs.iterdir()):
                text = path.read_text(errors="replace").replace("\0", "")
                for pattern, replacement in self._patterns:
                    text = re.sub(pattern, replacement, text)
                entry = tarfile.TarInfo(f"{self.name}/{path.name}")  # which has no owner
                entry.size, entry.mtime = len(text.encode()), int(time.time())
                archive.addfile(entry, io.BytesIO(text.encode()))
        part.replace(self.path)
