"""What a capture learns of its child processes, for its own dump."""

import json
import multiprocessing
import time
from dataclasses import dataclass, field
from pathlib import Path

from adump.builders.children.lineage import Parent, with_pid
from adump.builders.harmless import ignoring, warn
from adump.builders.sink import Sink
from adump.model.errors import AdumpError
from adump.storage import family, unrecorded
from adump.storage.reader import StoredDump


@dataclass
class News:
    recorded: list[list[int]] = field(default_factory=list)  # each dump's pid and created_ns
    unrecorded: list[str] = field(default_factory=list)


class Children:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._older = {child.pid: _cpu_ns(child.pid) for child in multiprocessing.active_children()}
        self._news: News | None = None

    def write_into(self, sink: Sink) -> bool:
        """Empty the mailbox into the dump, and say whether any child had something to record."""
        first, news = self._news is None, self._news or self._read()
        self._news = news
        with ignoring(OSError):
            self._parent.mailbox.unlink()
        if news.recorded:
            sink.annotate({family.CHILDREN: news.recorded})
        for what in news.unrecorded:
            sink.unrecorded(what)
        if first and news.unrecorded:
            warn(f"{sink.writer.path} lacks {news.unrecorded[0]}")
        if self._older_have_run():
            sink.unrecorded("child processes that began before the capture; open the capture first")
        return bool(news.recorded or news.unrecorded)

    def remove_idle_launcher(self) -> None:
        """Delete the closed dump if rank 0 has taken its name, and it has nothing to say."""
        aside = with_pid(Path(self._parent.file), self._parent.pid)
        with ignoring(OSError, AdumpError), StoredDump(aside) as dump:
            said = dump.ops or dump.incomplete or unrecorded.read(dump.metadata)
            if not said and family.key_of(dump.metadata) == self._parent.key:
                aside.unlink()

    def _read(self) -> News:
        news, lines = News(), []
        with ignoring(OSError):
            lines = self._parent.mailbox.read_text(errors="replace").splitlines()
        for line in lines:
            try:
                told = json.loads(line)
                if "recorded" in told:
                    news.recorded.append([*map(int, told["recorded"])])
                else:
                    news.unrecorded.append(str(told["unrecorded"]))
            except (ValueError, TypeError, KeyError):  # a full disk has cut it short
                news.unrecorded.append("a child process, whose report cannot be read")
        news.unrecorded = list(dict.fromkeys(news.unrecorded))
        return news

    def _older_have_run(self) -> bool:
        """Whether a child that began before the capture, and so knows nothing of it, has worked."""
        return any(before is None or _cpu_ns(pid) != before for pid, before in self._older.items())


def any_still_running() -> bool:
    return any(not child.daemon for child in multiprocessing.active_children())


def _cpu_ns(pid: int | None) -> int | None:
    with ignoring(OSError):
        return time.clock_gettime_ns(~(pid or 0) << 3 | 2)  # Linux's id of a process's CPU clock
    return None
