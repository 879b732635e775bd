"""Like flash-attn's: it imports torch without declaring it, so it cannot even be read where torch is missing."""

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

setup(
    name="tiny-cuda",
    version="1.0",
    install_requires=["torch"],
    ext_modules=[CUDAExtension("tiny_cuda", ["tiny_cuda.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
