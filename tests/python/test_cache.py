import errno
import os
import random
import resource
import shutil
import stat
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from hotpass._commands import main
from hotpass._support import disk_cache

pytestmark = pytest.mark.filterwarnings("error")
KIB = 1024


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    path = tmp_path / "nested" / "cache"
    monkeypatch.setenv("HOTPASS_CACHE_DIR", str(path))
    monkeypatch.delenv("HOTPASS_CACHE_LIMIT_MIB", raising=False)
    return path


def stored_file(key, data):
    disk_cache.store("kernel", key, data)
    return disk_cache.folder() / disk_cache._name("kernel", key)


def bytes_in_use():
    return sum(entry.size for entry in disk_cache.entries())


@pytest.mark.parametrize("data", [b"", b"code", bytes(range(256)) * 999], ids=len)
def test_what_is_stored_is_loaded(data):
    key = "any text: /../\0\n\udc80" * 100
    assert disk_cache.load("kernel", key) is None
    disk_cache.store("kernel", key, data)
    assert disk_cache.load("kernel", key) == data
    assert disk_cache.load("kernel", key + " ") is None
    assert disk_cache.load("graph", key) is None


def test_a_kind_cannot_name_another_folder():
    with pytest.raises(ValueError, match="cache kind"):
        disk_cache.store("../kernel", "key", b"code")


def test_folder_follows_the_environment(monkeypatch, folder):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch")
    assert disk_cache.folder() == folder
    monkeypatch.delenv("HOTPASS_CACHE_DIR")
    assert disk_cache.folder() == Path("/scratch/hotpass")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert disk_cache.folder() == Path("/home/ada/.cache/hotpass")


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:10], lambda b: b[:-1], lambda b: b + b"!", lambda b: b[::-1]],
    ids=["empty", "in checksum", "in data", "extended", "scrambled"],
)
def test_damaged_entry_misses_and_is_replaced(damage):
    file = stored_file("key", b"code")
    file.write_bytes(damage(file.read_bytes()))
    assert disk_cache.load("kernel", "key") is None
    disk_cache.store("kernel", "key", b"code")
    assert disk_cache.load("kernel", "key") == b"code"


def test_random_damage_never_gives_other_data(folder):
    for seed in range(int(os.environ.get("HOTPASS_FUZZ_SEEDS", 300))):
        dice = random.Random(seed)
        data = dice.randbytes(dice.choice([0, 1, 40, 5000]))
        entry = stored_file("key", data)
        intact = entry.read_bytes()
        for file in (entry, folder / disk_cache._TALLY):
            content = bytearray(file.read_bytes())
            start = dice.randint(0, len(content))
            content[start : start + dice.choice([0, 1, 64])] = dice.randbytes(dice.randrange(3))
            file.write_bytes(content)
        assert disk_cache.load("kernel", "key") == (data if entry.read_bytes() == intact else None)


@pytest.mark.parametrize("kind", ["pipe", "terabyte", "endless"])
def test_entry_that_cannot_be_read_to_its_end_misses(kind):
    file = stored_file("key", b"code")
    if kind == "terabyte":
        os.truncate(file, 1 << 40)
    else:
        file.unlink()
        os.mkfifo(file, 0o600) if kind == "pipe" else file.symlink_to("/dev/zero")
    assert disk_cache.load("kernel", "key") is None
    assert stored_file("key", b"code").is_file() and disk_cache.load("kernel", "key") == b"code"


def test_entry_under_the_wrong_name_misses():
    shutil.copy(stored_file("first", b"one"), stored_file("second", b"two"))
    assert disk_cache.load("kernel", "second") is None


@pytest.mark.parametrize("package", ["hotpass", "torch", "llvmlite"])
def test_entry_of_another_version_misses(monkeypatch, package):
    disk_cache.store("kernel", "key", b"code")
    version = disk_cache.importlib.metadata.version
    monkeypatch.setattr(
        disk_cache.importlib.metadata,
        "version",
        lambda name: version(name) + "1" * (name == package),
    )
    monkeypatch.setattr(disk_cache, "_BUILD", disk_cache._identify_build())
    assert disk_cache.load("kernel", "key") is None


def test_editing_hotpass_makes_another_build(monkeypatch, tmp_path):
    source = tmp_path / "disk_cache.py"
    monkeypatch.setattr(disk_cache, "__file__", str(source))
    source.write_text("before")
    before = disk_cache._identify_build()
    source.write_text("edited")
    assert disk_cache._identify_build() != before


def test_folder_and_files_are_private(folder):
    previous = os.umask(0)
    try:
        disk_cache.store("kernel", "key", b"code")
    finally:
        os.umask(previous)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}


@pytest.mark.parametrize("exposure", ["group", "world", "owner"])
def test_folder_that_others_can_write_is_refused(folder, monkeypatch, exposure):
    disk_cache.store("kernel", "key", b"code")
    before = set(folder.iterdir())
    if exposure == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    else:
        folder.chmod(0o770 if exposure == "group" else 0o1707)
    with pytest.warns(RuntimeWarning, match="other users can write") as caught:
        assert disk_cache.load("kernel", "key") is None
        disk_cache.store("kernel", "other", b"code")
    assert len(caught) == 1
    assert set(folder.iterdir()) == before


def test_entry_that_others_can_write_misses():
    stored_file("key", b"code").chmod(0o666)
    assert disk_cache.load("kernel", "key") is None


def test_read_only_cache_serves_and_warns_once(monkeypatch):
    disk_cache.store("kernel", "old", b"code")

    def refuse(*arguments, **keywords):  # File modes would not stop root.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(disk_cache, "_create", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    with pytest.warns(RuntimeWarning, match="Read-only") as caught:
        for key in "abc":
            disk_cache.store("kernel", key, b"code")
    assert len(caught) == 1
    assert disk_cache.load("kernel", "old") == b"code"


def test_failed_write_warns_once_and_keeps_the_old_entry(folder):
    disk_cache.store("kernel", "key", b"old")
    before = set(folder.iterdir())
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resource.setrlimit(resource.RLIMIT_FSIZE, (KIB, previous[1]))
        try:
            for _ in range(3):
                disk_cache.store("kernel", "key", bytes(64 * KIB))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, previous)
    assert len(caught) == 1
    assert set(folder.iterdir()) == before
    assert disk_cache.load("kernel", "key") == b"old"


def test_file_in_place_of_the_folder_warns_once(folder):
    folder.parent.mkdir()
    folder.touch()
    with pytest.warns(RuntimeWarning, match="cannot use the cache") as caught:
        disk_cache.store("kernel", "key", b"code")
        assert disk_cache.load("kernel", "key") is None
    assert len(caught) == 1


def test_entries_unused_for_longest_go_first(monkeypatch):
    monkeypatch.setenv("HOTPASS_CACHE_LIMIT_MIB", "1")
    data = bytes(99 * KIB)
    for age in range(10):
        os.utime(stored_file(str(age), data), (age, age))
    assert disk_cache.load("kernel", "0") == data
    disk_cache.store("kernel", "10", data)
    kept = [age for age in range(11) if disk_cache.load("kernel", str(age))]
    assert kept == [0, 5, 6, 7, 8, 9, 10]


def test_limit_holds_with_few_listings(monkeypatch):
    monkeypatch.setenv("HOTPASS_CACHE_LIMIT_MIB", "1")
    listings, list_folder = [], disk_cache._list
    monkeypatch.setattr(
        disk_cache, "_list", lambda root: listings.append(root) or list_folder(root)
    )
    for index in range(1000):
        disk_cache.store("kernel", str(index), b"code")
    assert len(listings) < 20
    assert 512 * KIB < bytes_in_use() <= 1024 * KIB


def test_limit_holds_after_the_tally_is_lost(monkeypatch, folder):
    monkeypatch.setenv("HOTPASS_CACHE_LIMIT_MIB", "1")
    disk_cache.store("kernel", "first", bytes(900 * KIB))
    (folder / disk_cache._TALLY).unlink()
    disk_cache.store("kernel", "second", bytes(900 * KIB))
    assert bytes_in_use() <= 1024 * KIB
    assert disk_cache.load("kernel", "second")


def test_limit_of_zero_stores_nothing(monkeypatch, folder):
    monkeypatch.setenv("HOTPASS_CACHE_LIMIT_MIB", "0")
    disk_cache.store("kernel", "key", b"code")
    assert not folder.exists()


def test_malformed_limit_warns_and_uses_the_default(monkeypatch):
    default = disk_cache.limit()
    monkeypatch.setenv("HOTPASS_CACHE_LIMIT_MIB", "2GB")
    with pytest.warns(RuntimeWarning, match="HOTPASS_CACHE_LIMIT_MIB=2GB"):
        assert disk_cache.limit() == default


def test_eight_ranks_share_a_cache_that_keeps_filling(monkeypatch):
    monkeypatch.setenv("HOTPASS_CACHE_LIMIT_MIB", "1")
    code = """
import sys
from hotpass._support import disk_cache

for step in range(200):
    key = str((step + int(sys.argv[1])) % 40)
    data = key.zfill(4).encode() * 10_000
    assert disk_cache.load("kernel", key) in (None, data)
    disk_cache.store("kernel", key, data)
"""
    command = [sys.executable, "-W", "error", "-c", code]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(8)]
    assert [rank.wait() for rank in ranks] == [0] * 8
    found = {key: data for key in map(str, range(40)) if (data := disk_cache.load("kernel", key))}
    assert found
    assert all(data == key.zfill(4).encode() * 10_000 for key, data in found.items())
    assert len(disk_cache.entries()) == len(found)


def test_info_counts_by_kind(capsys, folder):
    for kind, key in [("graph", "a"), ("kernel", "a"), ("kernel", "b")]:
        disk_cache.store(kind, key, bytes(1023 * KIB))
    assert main.main(["cache", "info"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"folder: {folder}",
        "limit:  1024 MiB",
        "in use: 3 entries, 3.0 MiB",
        "  graph: 1 entry, 1.0 MiB",
        "  kernel: 2 entries, 2.0 MiB",
    ]


def test_clear_removes_only_entries(folder):
    file = stored_file("key", b"code")
    shutil.copy(file, f"{file}.0123abcd")  # As left by a process killed while it wrote.
    (folder / "notes.hotpass").touch()
    (folder / "data").mkdir()
    assert main.main(["cache", "clear"]) == 0
    assert {path.name for path in folder.iterdir()} == {"notes.hotpass", "data"}


def test_commands_do_not_create_the_folder(folder):
    command = [sys.executable, "-m", "hotpass", "cache", "info"]
    assert "0 entries" in subprocess.check_output(command, text=True)
    assert main.main(["cache", "clear"]) == 0
    assert not folder.exists()


def test_command_reports_a_refused_folder(capsys, folder):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    assert main.main(["cache", "info"]) == 1
    assert "other users can write" in capsys.readouterr().err
