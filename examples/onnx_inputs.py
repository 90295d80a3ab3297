"""Real photos, text and speech for onnx_accuracy.py, from unpacked Debian packages.

No photo, passage or recording serves both to calibrate and to test. Each package's
usr/share/doc/PACKAGE/copyright names the authors and the licences.
"""

import re

import numpy as np
import torch
import transformers
from onnx_exports import MODELS
from PIL import Image

from fp8kit.verify.input_files import read_audio

PHOTOS = {
    "usr/lib/python3/dist-packages/skimage/data": (
        "astronaut.png camera.png chelsea.png coffee.png coins.png motorcycle_left.png rocket.jpg"
    ),
    "usr/share/backgrounds/mate/nature": "*.jpg",
    "usr/share/doc/opencv-doc/examples/data": (
        "aero1.jpg aloeL.jpg apple.jpg baboon.jpg basketball1.png board.jpg building.jpg "
        "butterfly.jpg chicky_512.png ela_original.jpg fruits.jpg graf1.png home.jpg left.jpg "
        "leuvenA.jpg licenseplate_motion.jpg messi5.jpg orange.jpg rubberwhale1.png smarties.png "
        "squirrel_cls.jpg stuff.jpg sudoku.png"
    ),
}
CROPS = {"calibration": 3, "test": 10}  # of each photo

TEXTS = {"calibration": "usr/share/games/fortunes/science", "test": "usr/share/games/fortunes/law"}
ROWS, TOKENS = {"calibration": 8, "test": 16}, 128

PROMPTS = "usr/share/asterisk/sounds/en_US_f_Allison"
SPEECH = {
    "calibration": ["usr/share/pocketsphinx/test/data/cards/*.wav", f"{PROMPTS}/demo-congrats.wav"],
    "test": ["usr/share/pocketsphinx/test/data/librivox/*.wav", f"{PROMPTS}/demo-instruct.wav"],
}
CLIPS, CLIP_SECONDS = {"calibration": 3, "test": 6}, 12


def files(root, patterns):
    for pattern in patterns:
        found = sorted(root.glob(pattern))
        if not found:
            raise SystemExit(f"{root / pattern} is missing: unpack its package there.")
        yield from found


def crops(path, count, random):
    """Squares of 60% to 100% of the shorter side."""
    with Image.open(path) as stored:
        photo = stored.convert("RGB")
    for _ in range(count):
        side = min(photo.size) * random.uniform(0.6, 1)
        left, top = (random.uniform(0, length - side) for length in photo.size)
        box = (left, top, left + side, top + side)
        yield np.asarray(photo.resize((224, 224), Image.Resampling.BICUBIC, box))


def pixel_values(pictures):
    """With ImageNet's mean and deviation taken out."""
    values = (np.stack(pictures) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(values.transpose(0, 3, 1, 2), np.float32)


def photo_inputs(root, part):
    """Every third photo calibrates."""
    patterns = [f"{folder}/{name}" for folder, names in PHOTOS.items() for name in names.split()]
    random, pictures = np.random.default_rng(0), []
    for index, path in enumerate(files(root, patterns)):
        if (index % 3 == 0) == (part == "calibration"):
            pictures += crops(path, CROPS[part], random)
    return {"pixel_values": pixel_values(pictures)}


def text_inputs(name, passages, rows, tokens):
    """An encoder gets a padded passage in each row, and the decoder running text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    if name == "distilgpt2":
        ids = tokenizer("\n".join(passages), verbose=False).input_ids[: rows * tokens]
        ids = np.array(ids, np.int64).reshape(rows, tokens)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    encoded = tokenizer(passages[:rows], padding="max_length", truncation=True, max_length=tokens)
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (name == "minilm")
    return {each: np.array(encoded[each], np.int64) for each in names}


def long_fortunes(root, part):
    (path,) = files(root, [TEXTS[part]])
    fortunes = [" ".join(each.split()) for each in re.split(r"(?m)^%$", path.read_text("utf-8"))]
    return [each for each in fortunes if len(each) >= 350]


def speech_inputs(root, part):
    """The decoder is fed the model's own transcripts, cut to the shortest."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(MODELS["whisper"])
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(MODELS["whisper"])
    rate = extractor.sampling_rate
    sound = torch.cat([read_audio(path, rate) for path in files(root, SPEECH[part])])
    clips = [clip.numpy() for clip in sound.split(CLIP_SECONDS * rate)[: CLIPS[part]]]
    features = extractor(clips, sampling_rate=rate, return_tensors="pt").input_features
    ids = model.generate(
        features, language="en", max_new_tokens=64, return_dict_in_generate=True
    ).sequences.numpy()
    ids = ids[:, (ids != model.generation_config.eos_token_id).all(0)]
    return {
        "input_features": features.numpy(),
        "decoder_input_ids": ids,
        "decoder_attention_mask": np.ones_like(ids),
    }


def real_inputs(name, root, part):
    """`part` is "calibration" or "test"."""
    if name == "resnet50":
        return photo_inputs(root, part)
    if name == "whisper":
        return speech_inputs(root, part)
    return text_inputs(name, long_fortunes(root, part), ROWS[part], TOKENS)
