import shutil

from PIL import Image

from tests.chat.families.harness import edited
from tests.chat.families.rows.audio import ROWS
from tests.media.recordings import write_recording
from tests.media.video.clips import write_clip


def prepare(folder):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.linear_gradient("L").resize((640, 480)).convert("RGB").save(folder / "portrait.jpg", exif=exif)
    write_clip(folder / "walk.mp4", 240, size=(320, 180), rate=30, options={"preset": "superfast"})
    write_recording(folder / "talk.mp3", "mp3", 5)
    [omni] = (row.generated for row in ROWS if row.family == "qwen2.5-omni")
    shutil.copytree(edited(omni.write(folder / "bare"), omni.settings), folder / "omni")
