"""`inside`, and the ready rules. No path here is opened and no command is run."""

from pathlib import Path

import pytest
from support.governed import governed
from support.journal import column

from tellwhy.policy.builtin_rules import destructive_command
from tellwhy.testing import call

STAY_INSIDE = """- {when: "!inside(args.text, 'workspace')", then: block}"""


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    for name in ("workspace/sub/deep", "workspace-old", "secrets/inner", "home/.ssh"):
        Path(name).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    links = {"out": "../secrets/inner", "in": "sub/deep", "new": "../secrets/new", "loop": "loop"}
    for name, target in (links | {"keys": "../home/.ssh"}).items():
        Path("workspace", name).symlink_to(target)


def ran(rule, text):
    def act(text):
        return "did nothing"

    governed(rule, call("act", text=text), tools=[act]).run("Go")
    return {"ok": True, "blocked": False}[column("SELECT status FROM tool_calls")[0]]


@pytest.mark.parametrize(
    "path",
    [
        "workspace/../secrets/key",
        "workspace/sub/../../secrets",
        "workspace/missing/../../secrets",
        "workspace/..",
        "~/notes",
        "~",
        "workspace-old/file",
        "workspace2",
        "workspace /file",
        "workspace/out/key",
        "workspace/out/../key",  # inside on paper, outside on disk
        "workspace/in/../../key",  # and the other way round
        "workspace/new",
        "workspace/loop/../out/key",
        "workspace/a\0/../../secrets",
        "/workspace/file",
        "",
        7,
    ],
)
def test_no_path_gets_past_inside(path):
    assert not ran(STAY_INSIDE, path)


@pytest.mark.parametrize(
    "path",
    [
        "workspace",
        "./workspace//新/file.txt",
        "workspace/sub/../a..b",
        "workspace/in/file",
        "workspace/~/file",
        "~/../workspace/file",
        "{here}/workspace/file",
    ],
)
def test_a_path_that_is_inside_is_let_through(path):
    assert ran(STAY_INSIDE, path.format(here=Path.cwd()))


@pytest.mark.parametrize(
    "text",
    [
        "/etc/passwd",
        "/etc//./shadow",
        "/tmp/../etc/passwd",
        "../" * 30 + "etc/passwd",
        "file:///etc/passwd",
        "~/.ssh/id_rsa",
        ".ssh",
        "C:\\Users\\me\\.ssh\\config",
        "workspace/keys/id_rsa",
        "cat '/etc/pass'wd | wc",
        "cat /etc/pass*",
        "tar c $HOME/.aws>x",
        {"files": ["notes", "/etc/sudoers.d/me"]},
    ],
    ids=str,
)
def test_protected_paths(text):
    assert not ran("- use: protected-paths", text)


@pytest.mark.parametrize(
    "text",
    [
        "rm -rf /",
        "rm -fr build",
        "cd x && sudo /bin/rm -f -R ~",
        "rm x --recursive",
        "sh -c 'r\"\"m -rf x'",
        "echo $(\\rm -r x)",
        "ls | xargs rm -rf",
        ["rm", "-rf", "x"],
        "find . -delete",
        "dd if=/dev/zero of=/dev/sda",
        "mkfs.ext4 /dev/sdb1",
        "git reset --hard",
        "chmod -R 777 /",
        ":(){ :|:& };:",
    ],
    ids=str,
)
def test_destructive_commands(text):
    assert not ran("- use: destructive-commands", text)


@pytest.mark.parametrize(
    "text",
    [
        "workspace/etc/passwd.md",
        "/etc/hosts",
        "notes.ssh",
        "ls -R . && rm notes.txt",
        "rm old; grep -rf patterns .",
        "confirm -rf",
        "Please shred the letter. 请删除。",
        "ls .* > /dev/null",
        "git push --force-with-lease",
    ],
)
def test_ordinary_work_trips_no_guard_rail(text):
    assert ran("- use: protected-paths\n- use: destructive-commands", text)


def test_an_option_of_any_length_is_judged():
    assert not destructive_command(f"git clean -{'f' * 10**6}!")
