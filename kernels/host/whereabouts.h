// Reads where a list of tensors lie, through DLPack's C exchange table. Unlike torch's own structs,
// that table has a stable layout, so one build serves every torch that offers it.
#pragma once

#include <Python.h>

#include <cstdint>
#include <new>
#include <vector>

namespace sparsesync::dlpack {

// The parts of DLPack 1.x that are read here.
struct Tensor {
    char* data;
    std::uint64_t device;
    std::uint32_t dims, dtype;
    const std::uint64_t *shape, *strides;
    std::uint64_t byte_offset;
};

struct Table {
    std::uint32_t major, minor;
    void* unused[4];
    int (*describe)(PyObject*, Tensor*);
};

// Bytes that differ whenever a tensor's class, address, device, dtype, shape or strides do. None
// if the table cannot say: for a sparse tensor, say, or something that is no tensor.
inline PyObject* whereabouts(PyObject*, PyObject* args) {
    PyObject *list, *base, *capsule;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyList_Type, &list, &PyType_Type, &base, &capsule)) {
        return nullptr;
    }
    constexpr char NAME[] = "dlpack_exchange_api";
    if (!PyCapsule_IsValid(capsule, NAME)) Py_RETURN_NONE;
    const auto* table = static_cast<const Table*>(PyCapsule_GetPointer(capsule, NAME));
    if (table->major != 1 || !table->describe) Py_RETURN_NONE;
    try {
        std::vector<std::uint64_t> words;
        words.reserve(8 * PyList_Size(list));
        for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
            PyObject* item = PyList_GetItem(list, i);
            Tensor t{};
            if (!PyObject_TypeCheck(item, reinterpret_cast<PyTypeObject*>(base)) ||
                table->describe(item, &t) != 0 || (t.dims && !t.strides)) {
                PyErr_Clear();
                Py_RETURN_NONE;
            }
            words.push_back(reinterpret_cast<std::uintptr_t>(Py_TYPE(item)));
            words.push_back(reinterpret_cast<std::uintptr_t>(t.data) + t.byte_offset);
            words.push_back(t.device);
            words.push_back(std::uint64_t{t.dtype} << 32 | t.dims);
            for (std::uint32_t d = 0; d < t.dims; ++d) {
                words.push_back(t.shape[d]);
                words.push_back(t.strides[d]);
            }
        }
        return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()),
                                         8 * words.size());
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
}

}  // namespace sparsesync::dlpack
