from PIL import Image


def prepare(folder):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.linear_gradient("L").resize((640, 480)).convert("RGB").save(folder / "portrait.jpg", exif=exif)
