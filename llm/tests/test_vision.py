"""From image files to logits: the towers, the files that hold them, and those that they read."""

import base64
import io

import gguf
import numpy as np
import PIL.Image
import PIL.PngImagePlugin
import pytest

from opdock import InputError
from opdock_llm import Model
from opdock_llm.chat import ChatTemplate
from opdock_llm.model import viewer
from opdock_llm.model.pictures import MAX_PIXELS, MAX_SCANS, Picture
from opdock_llm.modeling.images import Image
from opdock_testing.cases import summary
from opdock_testing.running import TOKENS, TOLERANCE, distance

from .seeing import models
from .seeing.models import (
    CLOSING,
    CONFIGS,
    OPENING,
    PLACEHOLDER,
    folder_of,
    picture,
    saved,
    seeing_model,
    sizes,
)
from .seeing.prompts import around, blank_png, logits_of, mixed, recorded, turned
from .serving.templates import PLAIN

pytestmark = pytest.mark.usefixtures("needs_cpu")


@pytest.fixture(scope="module")
def files(write_gguf, byte_level_metadata):
    return {name: seeing_model(write_gguf, byte_level_metadata, name) for name in CONFIGS}


@pytest.fixture(scope="module")
def qwen(files):
    """It leaves the size of an image whose sides are multiples of 8, up to 160 tokens."""
    text, mmproj = files["qwen35"]
    with Model.load(text, "cpu", threads=1, mmproj=mmproj, **sizes("qwen35")) as model:
        yield model


@pytest.fixture(scope="module")
def gemma(files):
    text, mmproj = files["gemma4"]
    with Model.load(text, "cpu", threads=1, mmproj=mmproj, image_max_tokens=12) as model:
        yield model


@pytest.mark.parametrize("name", CONFIGS)
def test_both_forms_give_the_logits_that_transformers_gave(tmp_path, files, name):
    (text, mmproj), prompt = files[name], mixed(name)
    folder = logits_of(folder_of(tmp_path, CONFIGS[name]), prompt)
    assert distance(summary(folder), recorded(name)) < TOLERANCE
    assert abs(logits_of(text, prompt, mmproj=mmproj, **sizes(name)) - folder).max() < 1e-4


@pytest.mark.parametrize("name", ["gemma4moe", "qwen35"])
def test_no_chunk_changes_a_bit(files, name):
    (text, mmproj), prompt = files[name], mixed(name)
    whole, cut = (logits_of(text, prompt, mmproj=mmproj, chunk=x, **sizes(name)) for x in (512, 7))
    assert np.array_equal(whole, cut)


@pytest.mark.parametrize(
    "device", ["reference", "cpu+lazy+cramped", pytest.param("cpu+minimal", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", ["gemma4moe", "qwen35"])
def test_awkward_devices_see_the_same(files, name, device):
    """A cramped device holds the patches in segments, and takes them in short chunks."""
    (text, mmproj), tokens = files[name], 60 if "cramped" in device else 4
    options = {"mmproj": mmproj, "image_max_tokens": tokens * (3 if "qwen" in name else 1)}
    prompt = around(saved(picture(0, 130, 120)))[:10]
    logits = logits_of(text, prompt, device, chunk=32, parallel=1, **options)
    assert distance(logits, logits_of(text, prompt, **options)) < TOLERANCE


def test_a_tower_changes_no_logit_of_text(files, gemma):
    with Model.load(files["gemma4"][0], "cpu", threads=1) as blind:
        assert np.array_equal(gemma.logits(TOKENS), blind.logits(TOKENS))


@pytest.mark.parametrize("kind", ["F16", pytest.param("BF16", marks=pytest.mark.slow), "Q8_0"])
@pytest.mark.parametrize("name", ["gemma4", "qwen35"])
def test_an_mmproj_as_it_is_published(write_gguf, files, name, kind):
    """Its matrices are narrow where their rows allow, and it may hold an audio encoder too."""

    def narrowed(tensors):
        quant = gguf.GGMLQuantizationType[kind]
        audio = dict.fromkeys(["a.blk.7.attn_q.weight", "mm.a.fc.weight"], np.ones((2, 2), "f4"))
        fit = [x for x, w in tensors.items() if w.ndim == 2 and w.shape[1] % 32 == 0]
        patches = {x: w.astype(np.float16) for x, w in tensors.items() if w.ndim == 4}
        matrices = {x: (gguf.quantize(tensors[x], quant), quant) for x in fit}
        return tensors | audio | patches | matrices

    def rounded(tensors):
        narrow = [(name, x) for name, x in narrowed(tensors).items() if name in tensors]
        return {k: gguf.dequantize(*x) if type(x) is tuple else x.astype("f4") for k, x in narrow}

    audio = {"clip.has_audio_encoder": True, "clip.audio.projector_type": "gemma4a"}
    both = (models.mmproj(write_gguf, CONFIGS[name], audio, x) for x in (narrowed, rounded))
    text, prompt = files[name][0], [saved(picture(0))]
    logits = (logits_of(text, prompt, "reference", mmproj=x, image_max_tokens=6) for x in both)
    assert distance(*logits) < TOLERANCE


def test_a_folder_lends_its_tower_or_goes_without(tmp_path, files):
    folder, prompt = folder_of(tmp_path, CONFIGS["qwen35"]), around(saved(picture(0)))
    lent = logits_of(files["qwen35"][0], prompt, mmproj=folder)
    assert distance(lent, logits_of(folder, prompt)) < TOLERANCE
    with pytest.raises(InputError, match="takes no images"):
        logits_of(folder, prompt, mmproj=False)
    folder_of(tmp_path, CONFIGS["qwen35"], without("model.visual.merger.norm.bias"))
    with pytest.warns(UserWarning, match=r"post_ln\.bias.*without its vision tower"):
        assert np.array_equal(logits_of(folder, TOKENS), logits_of(folder, TOKENS, mmproj=False))
    with pytest.raises(InputError, match=r"post_ln\.bias"):
        logits_of(folder, TOKENS, mmproj=folder)
    wider = CONFIGS["qwen35"]["vision_config"] | {"out_hidden_size": 96}
    with pytest.raises(InputError, match=r"--no-mmproj.* does not match .* 96 wide"):
        logits_of(folder_of(tmp_path, CONFIGS["qwen35"] | {"vision_config": wider}), TOKENS)
    folder_of(tmp_path, CONFIGS["qwen35"], lambda x: {k: x[k] for k in x if "visual" not in k})
    with pytest.raises(InputError, match="takes no images"):
        logits_of(folder, prompt)


def without(name):
    return lambda tensors: {key: x for key, x in tensors.items() if key != name}


def adding(name):
    return lambda tensors: tensors | {name: np.ones(32, np.float32)}


def narrower(tensors):
    return tensors | {x: tensors[x][:48] for x in ("mm.2.weight", "mm.2.bias")}


@pytest.mark.parametrize(
    ("text", "tower", "changes", "edit", "cause"),
    [
        ("gemma4", "qwen35", {}, dict, "does not match .* it is for qwen35, and not gemma4"),
        ("qwen35moe", "gemma4", {}, dict, "does not match .* it is for gemma4"),
        ("qwen35", "qwen35", {}, narrower, "does not match .* 48 wide, and the model's are 64"),
        ("qwen35", "qwen35", {"clip.projector_type": "ldp"}, dict, "unknown projector 'ldp'"),
        ("qwen35", "qwen35", {"clip.projector_type": None}, dict, "no projector"),
        ("qwen35", "qwen35", {}, adding("v.deepstack.1.norm.weight"), "Qwen3-VL's"),
        ("qwen35", "qwen35", {}, without("v.patch_embd.weight.1"), "no tensor patch_embd.weight.1"),
        ("qwen35", "qwen35", {"clip.vision.image_std": [1.0, 0.0, 1.0]}, dict, "image_std"),
        ("qwen35", "qwen35", {"clip.vision.attention.head_count": 3}, dict, "among 3 heads"),
        ("gemma4", "gemma4", {"clip.vision.patch_size": 5}, dict, "patch_embd.weight is f32"),
        ("gemma4", "gemma4", {"clip.vision.block_count": 2}, dict, "tensors for more"),
        ("gemma4", "gemma4", {}, adding("v.blk.1.ls1.weight"), "v.blk.1.ls1.weight is not supp"),
    ],
)
def test_a_wrong_projector_is_refused(write_gguf, files, text, tower, changes, edit, cause):
    mmproj = models.mmproj(write_gguf, CONFIGS[tower], changes, edit)
    with pytest.raises(InputError, match=cause):
        Model.load(files[text][0], "cpu", mmproj=mmproj)


def test_a_projector_and_a_model_are_not_each_other(files, tiny_llama):
    text, mmproj = files["gemma4"]
    for model, projector, cause in [
        (text, text, "no projector"),
        (mmproj, False, "projector.* --mmproj"),
        (tiny_llama(), mmproj, "it is for gemma4, and not llama"),
        (text, text.with_name("absent.gguf"), "no such file"),
        (text, 3, "mmproj is a path"),
    ]:
        with pytest.raises(InputError, match=cause):
            Model.load(model, "cpu", mmproj=projector)


UPRIGHT = np.asarray(picture(0, 48, 32))
LYING = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
    9: UPRIGHT,
}
EXACTLY = {"PNG": {}, "WEBP": {"lossless": True}, "JPEG": {"quality": 100, "subsampling": 0}}


@pytest.mark.parametrize("kind", EXACTLY)
def test_exif_turns_an_image_upright(qwen, kind):
    for orientation, pixels in LYING.items():
        file = turned(PIL.Image.fromarray(pixels), orientation, kind, **EXACTLY[kind])
        opened = PIL.Image.open(io.BytesIO(file))
        for source in file, opened:
            error = abs(qwen.image(source).pixels - UPRIGHT.astype(int)).max()
            assert error <= 4 * (kind == "JPEG")
        assert opened.getexif()[0x0112] == orientation


def test_every_mode_looks_as_it_would_on_a_white_page(qwen):
    grey, alpha = UPRIGHT[..., :1], UPRIGHT[..., 1:2]
    image, palette = PIL.Image.fromarray, PIL.Image.fromarray(UPRIGHT).quantize(8)
    hidden, deep = np.asarray(palette)[..., None] == 2, grey[..., 0].astype(np.uint16) * 257

    def veiled(pixels):
        return pixels * (alpha / 255) + (255 - alpha)

    for file, expected in [
        (saved(image(grey[..., 0])), grey),
        (saved(image(grey[..., 0] > 99)), 255 * (grey > 99)),
        (saved(image(deep)), grey),
        (saved(image(deep), transparency=int(deep[0, 0])), np.where(grey == grey[0, 0], 255, grey)),
        (saved(image(np.dstack([grey, alpha]))), veiled(grey)),
        (saved(image(np.dstack([UPRIGHT, alpha]))), veiled(UPRIGHT)),
        (saved(image(np.dstack([UPRIGHT, alpha])), "WEBP", lossless=True), veiled(UPRIGHT)),
        (saved(palette), np.asarray(palette.convert("RGB"))),
        (saved(palette, transparency=2), np.where(hidden, 255, palette.convert("RGB"))),
        (saved(image(UPRIGHT).convert("CMYK"), "JPEG", quality=100), UPRIGHT),
        (saved(image(grey[..., 0]), "JPEG", quality=100, progressive=True), grey),
        (saved(image(UPRIGHT), save_all=True, append_images=[picture(1, 48, 32)]), UPRIGHT),
        (saved(image(UPRIGHT), exif=b"Exif\0\0no TIFF"), UPRIGHT),
    ]:
        assert abs(qwen.image(file).pixels - expected.astype(float)).max() <= 2


@pytest.mark.parametrize("kind", EXACTLY)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_file_is_an_image_or_an_input_error(qwen, kind):
    rng, file, refused = np.random.RandomState(0), turned(picture(0), 6, kind), 0
    for length in range(0, len(file) - 32, len(file) // 20):
        with pytest.raises(InputError, match=r"is broken|is not a PNG"):
            qwen.image(file[:length])
    for _ in range(100):
        damaged = bytearray(file)
        damaged[rng.randint(min(len(file), 300))] = rng.randint(256)
        try:
            qwen.image(bytes(damaged))
        except InputError:
            refused += 1
    assert refused


def test_too_many_pixels_are_refused_by_the_headers_alone(qwen):
    """These files end after their headers, so that decoding one would give another error."""
    for width, height in (8001, 8000), (60_000, 60_000), (65_536, 1):
        with pytest.raises(InputError, match=f"{width:,} x {height:,} pixels.* {MAX_PIXELS:,}"):
            qwen.image(blank_png(width, height))
    with pytest.raises(InputError, match="256,000,000 pixels in all"):
        qwen.prompter.viewer.read([blank_png(8000, 8000)] * 5)
    with pytest.raises(InputError, match="exceed the context of 4,096"):
        qwen.prompter.viewer.read([blank_png(96, 96)] * 29)


def test_an_animation_s_header_takes_no_canvas(qwen, monkeypatch):
    monkeypatch.setattr(PIL.Image.core, "fill", lambda *_: pytest.fail("it took one"))
    with pytest.raises(InputError, match="60,000 x 60,000 pixels"):
        qwen.image(blank_png(60_000, 60_000, animated=True))


def test_small_images_count_as_large_as_they_are_made(gemma, monkeypatch):
    monkeypatch.setattr(viewer, "MAX_PROMPT_PIXELS", 2 * 36 * 36)
    assert len(gemma.prompter.viewer.read([picture(0, 1, 1)] * 2)) == 2
    with pytest.raises(InputError, match="pixels in all"):
        gemma.prompter.viewer.read([picture(0, 1, 1)] * 3)


def test_a_jpeg_may_not_repeat_its_scans_without_end(qwen):
    """Each takes a few bytes of the file, and a pass over all the pixels."""
    file = saved(picture(0), "JPEG", progressive=True)
    scan, more = file[file.rindex(b"\xff\xda") : -2], MAX_SCANS - file.count(b"\xff\xda")
    qwen.image(file[:-2] + scan * more + file[-2:])
    with pytest.raises(InputError, match=f"{MAX_SCANS} scans"):
        qwen.image(file[:-2] + scan * (more + 1) + file[-2:])


def test_a_png_may_have_notes_of_any_length(qwen):
    """ImageMagick keeps EXIF in one."""
    notes, exif = PIL.PngImagePlugin.PngInfo(), PIL.Image.Exif()
    exif[0x0112] = 3
    notes.add_itxt("XML:com.adobe.xmp", " " * 2_000_000, zip=True)
    notes.add_text("Raw profile type exif", f"\nexif\n0\n{exif.tobytes().hex()}", zip=True)
    file = saved(PIL.Image.fromarray(LYING[3]), pnginfo=notes, icc_profile=bytes(2_000_000))
    assert np.array_equal(qwen.image(file).pixels, UPRIGHT)


def test_other_things_are_no_images(qwen, gemma, tmp_path):
    with (tmp_path / "film.mp4").open("wb") as film:
        film.truncate(1 << 40)
    for source, cause in [
        (tmp_path / "film.mp4", "film.mp4 is not a PNG"),
        (saved(picture(0), "TIFF"), "not a PNG, JPEG or WebP"),
        (tmp_path / "absent.png", "absent.png: No such file"),
        (tmp_path, "directory"),
        ("https://example.invalid/a.png", "no other is fetched"),
        (UPRIGHT, "an image is bytes"),
    ]:
        with pytest.raises(InputError, match=cause):
            qwen.image(source)
    with pytest.raises(InputError, match="the model that sees it"):
        qwen.logits([gemma.image(picture(0))])


def test_any_shape_takes_from_one_token_to_the_most(qwen, gemma):
    lengths = 1, 2, 7, 8, 50, 100, 101, 999, 8000, 65_535
    for encoder in (model.prompter.viewer.encoder for model in (qwen, gemma)):
        for height, width in np.stack(np.meshgrid(lengths, lengths), -1).reshape(-1, 2).tolist():
            rows, columns = encoder.grid(height, width)
            assert 1 <= rows * columns <= encoder.max_tokens
            assert encoder.grid(width, height) == (columns, rows)  # EXIF changes no count.


def spelled(model, prompt):
    names = {OPENING: "(", CLOSING: ")", PLACEHOLDER: "?"}
    return "".join(
        f"{x.rows}x{x.columns}"
        if isinstance(x, Image)
        else names.get(x) or model.tokenizer.decode([x])
        for x in prompt
    )


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_a_template_places_images_between_their_markers(request, family):
    model = request.getfixturevalue(family)
    seer, vocabulary = model.prompter.viewer, model.prompter.vocabulary
    typed = seer.encoder.markers.placeholder
    wide, tall = picture(0, 32, 24), picture(1, 24, 32)
    content = [{"type": "text", "text": typed}, {"type": "image", "image": tall}]
    chat = [{"role": "user", "content": content}]
    prompt = seer.chat(model.prompter.template, chat, [wide])
    assert spelled(model, prompt) == f"user\n(3x4){typed}(4x3)\nassistant\n"
    prompt = seer.chat(ChatTemplate(PLAIN, vocabulary), chat, [wide])
    assert spelled(model, prompt) == f"user\n(3x4)\n{typed}\n(4x3)\nassistant"
    assert spelled(model, seer.text(vocabulary, "a", [wide], True)) == "(3x4)a"
    with pytest.raises(InputError, match="drops"):
        seer.chat(ChatTemplate("{{ messages[0].role }}", vocabulary), chat)


def test_a_chat_may_spell_an_image_as_openai_or_qwen_do(qwen, tmp_path):
    (path := tmp_path / "a.png").write_bytes(file := saved(picture(0, 32, 24)))
    url = f"data:image/png;base64,{base64.b64encode(file).decode()}"

    def prompt(part):
        return qwen.encode_chat([{"role": "user", "content": [part]}])

    for part in {"type": "image_url", "image_url": {"url": url}}, {"image": url}, {"image": path}:
        assert spelled(qwen, prompt(part)) == "user\n(3x4)\nassistant\n"
    with pytest.raises(InputError, match="no other is fetched"):
        prompt({"type": "image_url", "image_url": {"url": str(path)}})


def test_low_detail_caps_the_longer_side(qwen):
    encoder, source = qwen.prompter.viewer.encoder, picture(0, 96, 48)
    capped = Picture(source, max_side=6 * encoder.side)
    image = capped.resized_for(encoder)
    assert (image.rows, image.columns, capped.tokens(encoder)) == (3, 6, 18)
    assert np.array_equal(image.pixels, source.resize((48, 24), PIL.Image.Resampling.BICUBIC))


def test_run_takes_images(opdock, refused, tmp_path, files, qwen):
    for seed in range(2):
        picture(seed).save(tmp_path / f"{seed}.png")
    text, mmproj = files["qwen35"]
    command = ["run", text, "-dev", "cpu", "-n", 12, "--temp", 0, "--mmproj", mmproj]
    command += "--image-min-tokens", 4, "--image", "0.png", "--image", "1.png"
    replies = [
        "".join(qwen.generate("hi", images=[*map(picture, seeds)], max_tokens=12, temperature=0))
        for seeds in ((0, 1), (1, 0))
    ]
    assert replies[0] != replies[1]
    assert opdock(*command, "-p", "hi").stdout.split() == replies[0].split()
    assert opdock(*command, stdin="hi\n").stdout.split() == replies[0].split()
    assert "takes no images" in refused(*command, "--no-mmproj", "-p", "hi")
