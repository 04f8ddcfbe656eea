"""Images in arguments, messages and tools' results: on each protocol, in the store, and when they are bad."""

import base64
import json
from dataclasses import dataclass

import providers
import pytest
from pictures import Pillow, opened, picture
from strict import Strict
from support import python

import shepherd as sp
from shepherd.admin import maintenance
from shepherd.cli.main import main
from shepherd.testing import Scripted, call


@sp.task
def look(repo: sp.GitRepo, shot: sp.Image) -> str:
    """Say what is wrong in `shot`."""


@sp.task
def browse(repo: sp.GitRepo) -> str:
    """Look around."""


@dataclass
class Page:
    title: str
    shots: list[sp.Image]


@sp.effect
def screenshot() -> Page:
    """Take one."""
    return Page("Home", [sp.Image(picture("WEBP"))])


@sp.task
def asking(repo: sp.GitRepo, shot: sp.Image) -> sp.Image:
    own = sp.Image(repo.path / "own.jpg")
    assert sp.ask([sp.Message("user", "Compare.", images=[shot, own, *screenshot().shots])]) == "Alike."
    assert look(repo, own) == "Alike."
    return own


def sent(request):
    return [[image.data for image in message.images] for message in request.messages if message.images]


def test_the_model_is_sent_them_from_arguments_files_and_tools(ws, root, model, monkeypatch):
    (root / "misnamed.png").write_bytes(photo := picture("JPEG"))
    script = [[call("read", path="misnamed.png"), call("read", path="README"), call("screenshot")], "Seen."]
    with providers.serve(script, monkeypatch, Strict) as server:
        run = ws.run(look.options(model=model, tools=[screenshot]), ws.repo(), sp.Image(shot := picture()))
        assert run.result == "Seen.", run.error
        assert sent(server.model.calls[-1]) == [[shot], [photo], [picture("WEBP")]]
        assert "shot: [image 1]" in server.model.calls[0].messages[0].text
        assert run.prompts[0].text.endswith(f"shot: [image {sp.Image(shot).id[:8]}]")
        assert run.replay().head == run.head and len(server.requests) == 2


def test_a_fork_finds_them_in_the_prompt_cache(ws, root, monkeypatch):
    (root / "a.png").write_bytes(picture(seed=1))
    with providers.serve([call("read", path="a.png"), call("bash", command="ls"), "Seen."], monkeypatch, Strict):
        run = ws.run(look.options(model="anthropic:scripted"), ws.repo(), sp.Image(picture()))
        fork = run.fork(4).resume().wait()
    first, second, third = (commit.usage for commit in run.trace if isinstance(commit.effect, sp.ModelCall))
    assert second.cached_tokens == first.input_tokens and third.cached_tokens == second.input_tokens > 6000
    assert fork.trace[5].usage.cached_tokens == third.input_tokens


def test_they_are_stored_once_and_outlast_gc_a_bundle_and_an_export(ws, root, tmp_path, capfd):
    (root / "own.jpg").write_bytes(own := picture("JPEG"))
    shot, store = sp.Image(picture(size=(400, 400))), ws._history.store
    task = asking.options(model=(model := Scripted(lambda _: "Alike.")))
    runs = [ws.run(task, ws.repo(), shot) for _ in range(3)]
    assert [run.result for run in runs] == [sp.Image(own)] * 3, runs[0].error
    assert store.db.query("SELECT sum(size) FROM objects WHERE chunks IS NULL")[0][0] < 1.5 * len(shot.data)
    maintenance.gc(store)
    assert maintenance.check(store, full=True).damage == []
    runs[0].export(tmp_path / "bundle")
    (tmp_path / "other").mkdir()
    with sp.workspace(tmp_path / "other", backend=ws.backend) as other:
        loaded = other.load(tmp_path / "bundle")
        assert sent(loaded.trace[2].effect) == [[shot.data, own, picture("WEBP")]] and loaded.result.data == own
    assert runs[0].replay().head == runs[0].head and len(model.calls) == 6
    assert not main(["-C", str(root), "export", runs[0].id, "--jsonl"])
    steps = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    [message] = next(step["effect"]["messages"] for step in steps if "messages" in step.get("effect", ()))
    assert base64.b64decode(message["images"][0]["base64"]) == shot.data


def test_another_process_resumes_with_an_argument_s_image(ws, root):
    run = ws.prepare(look.options(model=Scripted([])), ws.repo(), sp.Image(picture()))
    maintenance.gc(ws._history.store)
    code = """
import sys, shepherd as sp
from shepherd.testing import Scripted
model = Scripted([lambda call: str(call.messages[0].images[0].size)])
print(sp.workspace().get(sys.argv[1]).resume(model=model).wait().result)"""
    assert python(code, root, run.id) == "(64, 48)"


def test_it_stays_with_a_run_that_goes_on_with_another_task(ws):
    run = ws.prepare(look.options(model=Scripted([])), ws.repo(), sp.Image(picture()))
    run.resume(task=look.options(instruction="Look hard.", model=Scripted([]))).wait()
    assert run.fork(0).resume(model=(model := Scripted(["Seen."]))).wait().result == "Seen."
    assert run.resume(model=model).wait().result == "Seen." and list(map(sent, model.calls)) == [[[picture()]]] * 2


def test_another_image_is_a_difference(ws):
    task = look.options(model=Scripted(["Seen."]))
    one, two = (ws.run(task, ws.repo(), sp.Image(picture(seed=seed))) for seed in (1, 2))
    assert one.trace[1].effect != two.trace[1].effect


def with_thumbnail():
    return picture("JPEG", exif=b"Exif\0\0" + picture("JPEG", (8, 8)), icc_profile=bytes(70_000))


SAVED = {
    "palette": lambda: picture(mode="P", optimize=True),
    "16 bits": lambda: picture(mode="I;16"),
    "animated PNG": lambda: picture(save_all=True, append_images=[Pillow.new("RGB", (64, 48))]),
    "bytes after the end": lambda: picture() + b"\r\n",
    "progressive": lambda: picture("JPEG", progressive=True),
    "CMYK": lambda: picture("JPEG", mode="CMYK"),
    "with a thumbnail and a profile": with_thumbnail,
    "a phone's two pictures": lambda: picture("MPO", save_all=True, append_images=[Pillow.new("RGB", (8, 8))]),
    "GIF": lambda: picture("GIF"),
    "lossy WebP": lambda: picture("WEBP"),
    "lossless WebP": lambda: picture("WEBP", lossless=True),
    "WebP with metadata": lambda: picture("WEBP", icc_profile=b"x"),
}


@pytest.mark.parametrize("how", SAVED)
def test_files_are_taken_as_programs_save_them_but_not_cut_short(how, tmp_path):
    (path := tmp_path / "Screenshot 1 é.PNG").write_bytes(data := SAVED[how]())
    image = sp.Image(path)
    assert (image.media_type, image.size) == opened(data) and image.data == data
    for end in (12, 30, len(data) // 3):
        with pytest.raises(sp.ShepherdError, match="cut short"):
            sp.Image(data[:end])


def test_a_png_with_a_damaged_colour_profile_is_taken_as_browsers_take_it():
    data = picture(icc_profile=b"profile").replace(b"ICC Profile", b"ICC profile")
    assert b"iCCPICC profile" in data and sp.Image(data).size == (64, 48)


BAD = {
    "damaged or cut short": lambda: picture()[:-200] + bytes(200),
    "8001 by 1 pixels": lambda: picture(size=(8001, 1)),
    "over 3,932,160 bytes": lambda: picture(size=(1200, 1200), compress_level=0),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_an_error_for_the_model_and_the_run_goes_on(ws, root, cause):
    (root / "bad.png").write_bytes(data := BAD[cause]())
    model = Scripted([call("read", path="bad.png"), lambda request: request.messages[-1].text])
    assert cause in ws.run(browse.options(model=model), ws.repo()).result and not sent(model.calls[-1])
    with pytest.raises(sp.ShepherdError, match=cause):
        sp.Image(data)


@pytest.mark.parametrize("source", [b"", b"<svg/>", "/nowhere.png", "/dev/zero", "/", "a\0", 3, None])
def test_what_is_no_image_is_refused(source):
    with pytest.raises(sp.ShepherdError, match="image"):
        sp.Image(source)


def test_a_path_is_no_image_argument(ws):
    with pytest.raises(sp.ShepherdError, match=r"sp\.Image"):
        ws.run(look.options(model=Scripted([])), ws.repo(), "shot.png")


def blind(request):
    if sent(request):
        raise providers.Status(500, "image input is not supported - hint: you may need to provide the mmproj")
    return call("read", path="a.png") if len(request.messages) == 1 else request.messages[-1].text


def test_a_model_that_cannot_see_is_told_so_of_a_file(ws, root, model, monkeypatch):
    (root / "a.png").write_bytes(picture())
    with providers.serve(blind, monkeypatch):
        assert "cannot be shown" in ws.run(browse.options(model=model), ws.repo()).result


def test_a_refused_argument_ends_the_run_and_another_model_resumes_it(ws, model, monkeypatch):
    with providers.serve(blind, monkeypatch) as server:
        run = ws.run(look.options(model=model), ws.repo(), sp.Image(picture()))
    assert "refused an image" in str(run.error) and len(server.requests) == 1
    assert run.resume(model=Scripted(["Seen."])).wait().result == "Seen."
