"""Scenes of known masks, written as labelling tools write them."""

import copy
import functools
import json
import shlex

import numpy as np
import pytest
from PIL import Image

import seglab
from seglab.config.datasets import build_dataset
from seglab.datasets.folder import Pairs
from seglab.inspection.check import check_dataset

HEIGHT, WIDTH = 32, 40


@functools.cache
def composed(*overrides):
    return seglab.compose("dataset=folder", *overrides, config_name="data")


class Export:
    """Each scene has a `cat` and, right of it, a `big dog`, both rectangles."""

    names = ("background", "big dog", "cat")
    size = HEIGHT, WIDTH
    empty = ()
    """The numbers of the scenes that have no object."""

    def __init__(self, root):
        self.root = root

    def boxes(self, number):
        """Each object's name, and its first and last pixel as x and y."""
        if number in self.empty:
            return []
        top = 2 + number % 9
        return [("cat", 2, top, 12, top + 9), ("big dog", 18, 20 - top, 35, 30 - top)]

    def mask(self, number):
        mask = np.zeros(self.size, np.uint8)
        for name, left, top, right, bottom in self.boxes(number):
            mask[top : bottom + 1, left : right + 1] = self.names.index(name)
        return mask

    def image(self, name, number, **options):
        coarse = np.random.default_rng(number).integers(0, 90, (4, 5, 3), np.uint8)
        backdrop = np.asarray(Image.fromarray(coarse).resize((WIDTH, HEIGHT), Image.BICUBIC))
        return self.save(name, backdrop + 70 * self.mask(number)[..., None], **options)

    def save(self, name, content, **options):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            content = Image.fromarray(content)
        if isinstance(content, Image.Image):
            content.save(path, **options)
        else:
            text = content if isinstance(content, str) else json.dumps(content)
            path.write_bytes(text.encode())
        return path

    def indexed(self, mask, palette):
        image = Image.fromarray(mask)
        image.putpalette(np.uint8(palette).tobytes())
        return image

    def coco(self, numbers=range(5), file="labels.json", folder="images"):
        images, annotations = [], []
        for n in numbers:
            self.image(f"{folder}/{n}.png", n)
            images.append({"id": n + 7, "file_name": f"{n}.png", "height": HEIGHT, "width": WIDTH})
            for name, x0, y0, x1, y1 in self.boxes(n):
                outline = [[x0, y0, x1 + 1, y0, x1 + 1, y1 + 1, x0, y1 + 1]]
                kind = {"big dog": 3, "cat": 17}[name]
                annotations.append(
                    {"image_id": n + 7, "category_id": kind, "segmentation": outline}
                )
        categories = [{"id": 17, "name": "cat"}, {"id": 3, "name": "big dog"}]
        self.save(file, {"images": images, "annotations": annotations, "categories": categories})

    def labelme(self):
        for n in range(5):
            self.image(f"{n}.png", n)
            shapes = [
                {"label": name, "shape_type": "rectangle", "points": [box[:2], box[2:]]}
                for name, *box in self.boxes(n)
            ]
            self.save(f"{n}.json", {"shapes": shapes, "imagePath": f"{n}.png"})

    def outlines(self, number):
        """Each object's name and corners. The image is saved too."""
        self.image(f"images/{number}.png", number)
        for name, x0, y0, x1, y1 in self.boxes(number):
            yield name, [[x0, y0], [x1 + 1, y0], [x1 + 1, y1 + 1], [x0, y1 + 1]]

    def label_studio(self):
        tasks, size = [], {"original_width": WIDTH, "original_height": HEIGHT}
        for n in range(5):
            values = (
                {"polygonlabels": [name], "points": (np.divide(points, (0.4, 0.32))).tolist()}
                for name, points in self.outlines(n)
            )
            results = [{"type": "polygonlabels", "value": value, **size} for value in values]
            data = {"image": f"/data/upload/1/c0ffee0{n}-{n}.png"}
            tasks.append({"data": data, "annotations": [{"result": results}]})
        self.save("project.json", tasks)

    def cvat(self):
        lines = ["<annotations><meta><job><labels>"]
        lines += [f"<label><name>{name}</name></label>" for name in self.names[1:]]
        lines.append("</labels></job></meta>")
        for n in range(5):
            lines.append(f'<image name="{n}.png" width="{WIDTH}" height="{HEIGHT}">')
            for name, points in self.outlines(n):
                text = ";".join(f"{x},{y}" for x, y in points)
                lines.append(f'<polygon label="{name}" points="{text}"/>')
            lines.append("</image>")
        self.save("annotations.xml", "\n".join([*lines, "</annotations>"]))

    def geojson(self):
        for n in range(5):
            features = [
                {
                    "geometry": {"type": "Polygon", "coordinates": [[*points, points[0]]]},
                    "properties": {"objectType": "annotation", "classification": {"name": name}},
                }
                for name, points in self.outlines(n)
            ]
            self.save(f"images/{n}.geojson", {"type": "FeatureCollection", "features": features})

    def yolo(self):
        for n in range(5):
            split = "valid" if n == 4 else "train"
            self.image(f"{split}/images/{n}.png", n)
            lines = []
            for name, x0, y0, x1, y1 in self.boxes(n):
                corners = (np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]]) + 0.5) / (40, 32)
                lines.append(" ".join(map(str, [self.names.index(name) - 1, *corners.flat])))
            self.save(f"{split}/labels/{n}.txt", "\n".join(lines))
        places = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
        self.save("data.yaml", f"{places}nc: 2\nnames: ['big dog', 'cat']\n")

    def runs(self, inside, order="F"):
        edges = np.flatnonzero(np.diff(np.r_[0, inside.ravel(order), 0])) + 1
        edges[1::2] -= edges[::2]
        return " ".join(map(str, edges))

    def rle(self, order="F"):
        rows = ["ImageId,ClassId,EncodedPixels"]
        for n in range(5):
            self.image(f"train_images/{n}.png", n)
            for value in (1, 2):
                rows.append(
                    f"{n}.png,{self.names[value]},{self.runs(self.mask(n) == value, order)}"
                )
        self.save("train.csv", "\n".join(rows))
        self.save("sample_submission.csv", "ImageId,ClassId,EncodedPixels\nx.png,cat,1 1")

    def layers(self, template="masks/{name}/{n}.png"):
        for n in range(5):
            self.image(f"images/{n}.png", n)
            for value in (1, 2):
                file = template.format(name=self.names[value].replace(" ", "_"), n=n)
                self.save(file, np.uint8(self.mask(n) == value) * 255)

    def check(self, *overrides):
        if not overrides:
            return check_dataset(Pairs(root=self.root))  # The same, without the cost of Hydra.
        return check_dataset(self.dataset(*overrides))

    def dataset(self, *overrides):
        config = copy.deepcopy(composed(*overrides))
        config.dataset.root = config.dataset.root or str(self.root)
        return build_dataset(config)

    def starting_lines(self, report):
        lines = (line.partition("Start from: ")[2] for line in repr(report).splitlines())
        return [shlex.split(line) for line in lines if line]

    def advised(self, *overrides):
        """The dataset that results from appending the printed line, as a shell would."""
        (line,) = self.starting_lines(self.check(*overrides))
        report = self.check(*overrides, *line)
        assert report.ok, repr(report)
        return report.data.dataset

    def masks(self, dataset):
        """Every mask by its image's name."""
        sources = map(dataset.open, dataset.splits())
        return {each.name(i): each[i].mask for each in sources for i in range(len(each))}

    def assert_reads_scenes(self, dataset, count=5, foreground=False):
        masks = self.masks(dataset)
        assert len(masks) == count
        for name, mask in masks.items():
            expected = self.mask(int(next(filter(str.isdigit, name))))
            assert np.array_equal(mask, expected > 0 if foreground else expected), name


@pytest.fixture
def export(tmp_path):
    return Export(tmp_path / "data")
