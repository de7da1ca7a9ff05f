"""The ImageNet recipes in pipeflow and its peers. Each reads the same files and makes float32 CHW at 224x224."""

import itertools
import threading
import time

MEAN = [0.485 * 255, 0.456 * 255, 0.406 * 255]
STD = [0.229 * 255, 0.224 * 255, 0.225 * 255]


def pipeline(library, root, recipe, threads, batch_size, device="cpu", settings=(), **decoder_options):
    """One script for both libraries: only the import differs."""
    if library == "dali":
        from nvidia.dali import fn, pipeline_def
    else:
        from pipeflow import fn, pipeline_def

    @pipeline_def(batch_size=batch_size, num_threads=threads, device_id=None if device == "cpu" else 0, seed=1)
    def define():
        jpegs, labels = fn.readers.file(file_root=str(root), random_shuffle=recipe == "training")
        if recipe == "training":
            images = fn.decoders.image_random_crop(jpegs, device=device, **decoder_options)
            images = fn.resize(images, size=(224, 224))
            return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), mean=MEAN, std=STD), labels
        images = fn.resize(fn.decoders.image(jpegs, device=device, **decoder_options), resize_shorter=256)
        return fn.crop_mirror_normalize(images, crop=(224, 224), mean=MEAN, std=STD), labels

    return define(**dict(settings))


def dali_style(device="cpu", **job):
    pipe = pipeline(device=device, **job)
    if device == "cpu":
        return lambda: len(pipe.run()[0])
    import torch

    return _on_gpu(lambda: len(torch.from_dlpack(pipe.run()[0].as_tensor())))


def _on_gpu(step):
    import torch

    step.finish, step.prefetched = torch.cuda.synchronize, 8  # a turn ends when its last batch is complete
    return step


def beside_python(**job):
    """The same job while another thread of the process runs pure Python."""
    step, last_step = dali_style(**job), [0.0]

    def spin():
        while True:
            while time.perf_counter() - last_step[0] < 0.5:
                sum(n * n for n in range(1000))
            time.sleep(0.01)

    def busy_step():
        last_step[0] = time.perf_counter()
        return step()

    threading.Thread(target=spin, daemon=True).start()
    return busy_step


def torchvision_loader(root, recipe, threads, batch_size):
    """As torchvision's guide advises: its own decoder, v2 transforms on uint8, and worker processes."""
    import torch
    from torchvision import datasets, io
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    training = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    geometry = training if recipe == "training" else [v2.Resize(256), v2.CenterCrop(224)]
    transform = v2.Compose([*geometry, v2.ToDtype(torch.float32), v2.Normalize(MEAN, STD, inplace=True)])
    data = datasets.ImageFolder(root, transform, loader=lambda path: io.decode_image(path, mode="RGB"))
    endless = itertools.cycle(torch.randperm(len(data)).tolist())  # no pause between epochs, like the others
    options = {"num_workers": threads, "multiprocessing_context": "fork"}
    batches = iter(torch.utils.data.DataLoader(data, batch_size, sampler=endless, **options))
    return lambda: len(next(batches)[0])


def torchvision_on_gpu(root, recipe, threads, batch_size):
    """Worker processes read, nvJPEG decodes whole batches, and only the geometry is done image by image."""
    import torch
    from torchvision import datasets, io
    from torchvision.transforms import v2

    data = datasets.ImageFolder(root, loader=io.read_file)
    endless = itertools.cycle(torch.randperm(len(data)).tolist())

    def collate(samples):  # one tensor crosses between processes much faster than hundreds
        return torch.cat([encoded for encoded, _ in samples]), [len(encoded) for encoded, _ in samples]

    options = {"num_workers": min(threads, 4), "multiprocessing_context": "fork", "collate_fn": collate}
    batches = iter(torch.utils.data.DataLoader(data, batch_size, sampler=endless, **options))
    geometry = v2.RandomResizedCrop(224) if recipe == "training" else v2.Compose([v2.Resize(256), v2.CenterCrop(224)])
    normalize = v2.Normalize(MEAN, STD, inplace=True)

    def step():
        encoded, sizes = next(batches)
        decoded = io.decode_jpeg(list(encoded.split(sizes)), mode="RGB", device="cuda")
        images = torch.stack([geometry(image) for image in decoded])
        if recipe == "training":
            images = torch.where(torch.rand(len(images), 1, 1, 1, device="cuda") < 0.5, images.flip(-1), images)
        return len(normalize(images.float()))

    return _on_gpu(step)
