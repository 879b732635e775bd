#include <Python.h>
#include <cublas_v2.h>
#include <torch/version.h>

__global__ void twice(float* values) { values[threadIdx.x] *= 2; }

void launch(float* values, int count) { twice<<<1, count>>>(values); }

static PyObject* built_with(PyObject*, PyObject*) {
    return PyUnicode_FromFormat("nvcc %d.%d, g++ %d, torch %d.%d.%d", __CUDACC_VER_MAJOR__, __CUDACC_VER_MINOR__,
                                __GNUC__, TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR, TORCH_VERSION_PATCH);
}

static PyMethodDef methods[] = {{"built_with", built_with, METH_NOARGS, nullptr}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "tiny_cuda", nullptr, -1, methods};

PyMODINIT_FUNC PyInit_tiny_cuda() { return PyModule_Create(&module); }
