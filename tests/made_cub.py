from PIL import Image, ImageDraw


def write_cub(folder, names):
    """CUB's layout. Each photo is blue, with a red square where its box is."""
    root = folder / "CUB_200_2011"
    for number, name in enumerate(names):
        photo, captions = root / "images" / name, (root.parent / "text" / name).with_suffix(".txt")
        for path in (photo, captions):
            path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.new("RGB", (200, 150), "blue")
        ImageDraw.Draw(image).rectangle((120, 40, 159, 79), "red")
        image.putpixel((0, 0), (20 * number, 0, 0))
        image.convert("L" if name == names[3] else "RGB").save(photo)
        captions.write_text(f"this\ufffd\ufffdis {name}\n\na second caption\n", encoding="utf-8")
    numbered = list(enumerate(names, start=1))
    (root / "images.txt").write_text("".join(f"{n} {name}\n" for n, name in numbered))
    (root / "bounding_boxes.txt").write_text(
        "".join(f"{n} 120.0 40.0 40 40\n" for n, _ in numbered)
    )
    return root.parent
