"""Wong and Kolter's MNIST network at ε = 0.1: their published bound, and the whole audit.

python -m benchmarks.mnist kw_mnist_eps0.1.onnx mnist.npz
"""

import sys
import time

import medrobust as mr


def main(network, images):
    model, data = mr.load_model(network), mr.load_dataset(images)
    x, y = data.split("test").tensors()
    bounds = mr.bounds.margin(model, x, y, mr.Threat(0.1), slopes="wong-kolter", clip=False)
    print(f"Not proved by Wong and Kolter's bound: {int((bounds <= 0).sum())} of {len(x)} (published: 582)")
    started = time.perf_counter()
    print(mr.audit(model, data, 0.1).images.groupby(["verdict", "by"]).size().to_string())
    print(f"The audit took {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
