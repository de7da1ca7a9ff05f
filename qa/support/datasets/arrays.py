"""Arrays, tables and COCO annotations for the examples, written by each format's own library."""

import io
import json

import numpy as np
from PIL import Image


def saved(array, save=np.save):
    file = io.BytesIO()
    save(file, array)
    return file.getvalue()


def encoded(pixels, kind="PNG"):
    return saved(pixels, lambda file, array: Image.fromarray(array).save(file, kind))


def write_examples(folder):
    import h5py
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    pixels, labels = rng.integers(0, 256, (7, 4, 6), np.uint8), np.arange(7)
    for name in ("npy/a", "npz", "hdf5", "parquet", "coco"):
        (folder / name).mkdir(parents=True)
    for n in range(7):
        np.save(folder / f"npy/a/{n}.npy", rng.normal(size=(2 + n, 3)).astype(np.float32))
    np.save(folder / "stacked.npy", np.moveaxis(pixels, 0, -1).copy())
    for n, (part, save) in enumerate([(slice(4), np.savez), (slice(4, 7), np.savez_compressed)]):
        save(folder / f"npz/{n}.npz", x=np.moveaxis(pixels[part], 0, -1).copy(), y=labels[part])
        with h5py.File(folder / f"hdf5/{n}.h5", "w") as file:
            file.create_dataset("records", data=pixels[part], compression="gzip" if n else None)
            file["labels"] = labels[part]
        columns = {"id": labels[part], "feature_a": labels[part] / 2, "feature_b": labels[part] * 0.25 + 1}
        columns["tokens"] = [list(range(label + 1)) for label in labels[part]]
        columns["image"] = [encoded(image) for image in pixels[part]]
        pq.write_table(pa.table(columns), folder / f"parquet/{n}.parquet", row_group_size=3)
    header = "label," + ",".join(f"pixel{n}" for n in range(6))
    np.savetxt(folder / "table.csv", np.c_[labels, pixels[:, 0]], "%d", ",", header=header, comments="")

    images, objects = [], []
    for n in range(7):
        (folder / f"coco/{n}.jpg").write_bytes(encoded(rng.integers(0, 256, (20 + n, 30, 3), np.uint8), "JPEG"))
        images.append({"id": n + 1, "file_name": f"{n}.jpg", "height": 20 + n, "width": 30})
        for k in range(1 + n % 3):
            x, y = 2 + 5 * k, 1 + n
            shapes = {"bbox": [x, y, 10, 8], "segmentation": [[x, y, x + 10, y, x, y + 8]], "keypoints": [x, y, 2]}
            objects.append({"id": len(objects), "image_id": n + 1, "category_id": 10 * k + 10, **shapes})
    rows = [f"{n},{n}.jpg,{['dog', 'cat'][n % 2]},{n + 0.5},train" for n in range(7)]
    (folder / "coco/photos.csv").write_text("\n".join(["id,photo,animal,weight,split", *rows]))
    for n in range(7):
        (folder / f"coco/{n}.txt").write_text(f"{n} 0.5 0.5 0.25 0.5\n" * (n + 1))
    document = {"images": images, "annotations": objects, "categories": [{"id": 10}, {"id": 20}, {"id": 30}]}
    (folder / "coco/instances.json").write_text(json.dumps(document))
