"""Small zip and Parquet files with known images."""

import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

from hfi.models.probes import create_probe_images
from tests.support.images import encode_image

IMAGES = [encode_image(pixels) for pixels in create_probe_images(64, 3).numpy()]
MEMBERS = {"a/0.png": IMAGES[0], "0.txt": b"BMW, red", "1.image": IMAGES[1], "2.png": IMAGES[2]}


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_parquet(path, images):
    cells = [{"bytes": image, "path": None} for image in images]
    pq.write_table(pa.table({"label": range(len(cells)), "image": cells}), path, row_group_size=1)
    return path
