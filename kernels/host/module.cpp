// The Python face of batch.h. backend.py allocates every result; _native.pyi lists the arguments.
#include <Python.h>
#include <unistd.h>

#include <memory>
#include <string>

#include "batch.h"
#include "whereabouts.h"

namespace sparsesync {
namespace {

constexpr char CAPSULE[] = "sparsesync.kernels.host";

class Instance {
public:
    explicit Instance(InstructionSet kernels) : kernels_(kernels) {}
    ~Instance() { forget_parent(); }

    bool& busy() {
        forget_parent();
        return busy_;
    }

    Batches& batches() {
        if (!batches_) batches_ = std::make_unique<Batches>(kernels_);
        return *batches_;
    }

private:
    // After a fork the pool's threads are gone, and may have held its locks. Nothing can be done
    // with it, not even destroying it, so the child leaves it behind and makes its own.
    void forget_parent() {
        if (process_ == getpid()) return;
        static_cast<void>(batches_.release());
        process_ = getpid();
        busy_ = false;
    }

    InstructionSet kernels_;
    std::unique_ptr<Batches> batches_;
    pid_t process_ = getpid();
    bool busy_ = false;
};

// Converters for PyArg_ParseTuple's "O&". The argument tuple keeps the memory alive.

int to_instance(PyObject* object, void* out) {
    return (*static_cast<void**>(out) = PyCapsule_GetPointer(object, CAPSULE)) != nullptr;
}

template <class T>
int to_array(PyObject* object, void* out) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, std::is_const_v<T> ? PyBUF_SIMPLE : PyBUF_WRITABLE)) {
        return 0;
    }
    *static_cast<Array<T>*>(out) = {static_cast<T*>(buffer.buf), buffer.len / i64(sizeof(T))};
    PyBuffer_Release(&buffer);
    return 1;
}

// A tensor, as its address and its size in bytes.
template <class T>
int to_memory(PyObject* object, void* out) {
    long long address, bytes;
    if (!PyArg_ParseTuple(object, "LL", &address, &bytes)) return 0;
    *static_cast<Array<T>*>(out) = {reinterpret_cast<T*>(address), bytes / i64(sizeof(T))};
    return 1;
}

int to_views(PyObject* object, void* out) {
    Views& views = *static_cast<Views*>(out);
    Element& e = views.element;
    return PyArg_ParseTuple(object, "(iiiiHH)O&O&", &e.width, &e.exponent_shift, &e.exponent_bits,
                            &e.cast, &e.nan_of_float32, &e.nan_of_float16, to_array<const Span>,
                            &views.spans, to_array<const SegmentRow>, &views.segments);
}

int to_changes(PyObject* object, void* out) {
    Changes& c = *static_cast<Changes*>(out);
    return PyArg_ParseTuple(object, "O&O&O&O&", to_memory<i32>, &c.positions, to_memory<u8>,
                            &c.values, to_array<i64>, &c.starts, to_array<i64>, &c.counts);
}

// One call from Python, whose first two arguments are always the instance and a thread count.
class Call {
public:
    template <class... Targets>
    bool parse(PyObject* args, const char* format, Targets... targets) {
        return PyArg_ParseTuple(args, format, to_instance, &instance_, &threads_, targets...);
    }

    // Runs `work` without the GIL, and returns None or raises.
    template <class Work>
    PyObject* run(Work work) {
        bool& busy = instance_->busy();
        if (busy) {
            return PyErr_Format(PyExc_RuntimeError, "these kernels are in use by another thread");
        }
        busy = true;
        PyObject* error = nullptr;
        std::string message;
        // Not a destructor's job: at exit, taking the GIL unwinds a daemon thread's stack.
        PyThreadState* state = PyEval_SaveThread();
        try {
            Batches& batches = instance_->batches();
            batches.threads = threads_;
            work(batches);
        } catch (const std::bad_alloc&) {
            error = PyExc_MemoryError;
        } catch (const std::invalid_argument& cause) {
            error = PyExc_ValueError;
            message = cause.what();
        } catch (const std::exception& cause) {
            error = PyExc_RuntimeError;
            message = cause.what();
        }
        PyEval_RestoreThread(state);
        busy = false;
        if (error) return PyErr_Format(error, "%s", message.c_str());
        Py_RETURN_NONE;
    }

private:
    Instance* instance_;
    int threads_;
};

PyObject* list_instruction_sets(PyObject*, PyObject*) {
    PyObject* names = PyList_New(0);
    for (const NamedSet& set : instruction_sets()) {
        PyObject* name = names ? PyUnicode_FromString(set.name) : nullptr;
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

PyObject* create(PyObject*, PyObject* args) {
    const char* name;
    if (!PyArg_ParseTuple(args, "s", &name)) return nullptr;
    for (const NamedSet& set : instruction_sets()) {
        if (std::strcmp(set.name, name) != 0) continue;
        return PyCapsule_New(new Instance(set.kernels), CAPSULE, [](PyObject* capsule) {
            delete static_cast<Instance*>(PyCapsule_GetPointer(capsule, CAPSULE));
        });
    }
    return PyErr_Format(PyExc_ValueError, "this CPU has no instruction set called '%s'", name);
}

PyObject* digest(PyObject*, PyObject* args) {
    Call call;
    Views views;
    Array<u64> digests;
    if (!call.parse(args, "O&iO&O&", to_views, &views, to_array<u64>, &digests)) return nullptr;
    return call.run([&](Batches& batches) { batches.digest(views, digests); });
}

PyObject* copy(PyObject*, PyObject* args) {
    Call call;
    Views source, target;
    if (!call.parse(args, "O&iO&O&", to_views, &source, to_views, &target)) return nullptr;
    return call.run([&](Batches& batches) { batches.copy(source, target); });
}

PyObject* compare(PyObject*, PyObject* args) {
    Call call;
    Views old, now;
    int advance;
    Array<const i64> most;
    long long room, listed = 0;
    Array<i64> starts, counts;
    if (!call.parse(args, "O&iO&O&pO&LO&O&", to_views, &old, to_views, &now, &advance,
                    to_array<const i64>, &most, &room, to_array<i64>, &starts, to_array<i64>,
                    &counts)) {
        return nullptr;
    }
    PyObject* none = call.run([&](Batches& batches) {
        listed = batches.compare(old, now, advance, most, room, starts, counts);
    });
    if (!none) return nullptr;
    Py_DECREF(none);
    return PyLong_FromLongLong(listed);
}

PyObject* collect(PyObject*, PyObject* args) {
    Call call;
    Changes changes;
    int width;
    if (!call.parse(args, "O&iO&i", to_changes, &changes, &width)) return nullptr;
    return call.run([&](Batches& batches) { batches.collect(changes, width); });
}

PyObject* pack(PyObject*, PyObject* args) {
    Call call;
    Views now;
    Changes changes;
    int form;
    Array<u8> out;
    Array<Record> records;
    if (!call.parse(args, "O&iO&O&iO&O&", to_views, &now, to_changes, &changes, &form,
                    to_memory<u8>, &out, to_array<Record>, &records)) {
        return nullptr;
    }
    if (form < PLAIN || form > DENSE) return PyErr_Format(PyExc_ValueError, "no form is %d", form);
    return call.run([&](Batches& b) { b.pack(now, changes, Form(form), out, records); });
}

PyObject* unpack(PyObject*, PyObject* args) {
    Call call;
    Views base;
    Array<const Record> records;
    Array<const u8> data;
    Changes changes;
    Unpacked out;
    if (!call.parse(args, "O&iO&O&O&O&O&O&O&O&", to_views, &base, to_array<const Record>, &records,
                    to_memory<const u8>, &data, to_changes, &changes, to_array<bool>, &out.valid,
                    to_array<u64>, &out.base, to_array<u64>, &out.result, to_array<Sums>,
                    &out.shift)) {
        return nullptr;
    }
    return call.run([&](Batches& batches) { batches.unpack(base, records, data, changes, out); });
}

PyObject* swap(PyObject*, PyObject* args) {
    Call call;
    Views views;
    Changes changes;
    Array<Sums> shift;
    if (!call.parse(args, "O&iO&O&O&", to_views, &views, to_changes, &changes, to_array<Sums>,
                    &shift)) {
        return nullptr;
    }
    return call.run([&](Batches& batches) { batches.swap(views, changes, shift); });
}

PyObject* overlay(PyObject*, PyObject* args) {
    Call call;
    Array<const OverlayJob> jobs;
    int width;
    if (!call.parse(args, "O&iO&i", to_array<const OverlayJob>, &jobs, &width)) return nullptr;
    return call.run([&](Batches& batches) { batches.overlay(jobs, width); });
}

PyObject* select(PyObject*, PyObject* args) {
    Call call;
    Array<const OverlayJob> jobs;
    int width;
    Array<i64> found;
    if (!call.parse(args, "O&iO&iO&", to_array<const OverlayJob>, &jobs, &width, to_array<i64>,
                    &found)) {
        return nullptr;
    }
    return call.run([&](Batches& batches) { batches.select(jobs, width, found); });
}

PyObject* merge(PyObject*, PyObject* args) {
    Call call;
    Views now;
    Array<const Log> logs;
    Changes out;
    if (!call.parse(args, "O&iO&O&O&", to_views, &now, to_array<const Log>, &logs, to_changes,
                    &out)) {
        return nullptr;
    }
    return call.run([&](Batches& batches) { batches.merge(now, logs, out); });
}

PyObject* trade(PyObject*, PyObject* args) {
    Call call;
    Views one, other;
    if (!call.parse(args, "O&iO&O&", to_views, &one, to_views, &other)) return nullptr;
    return call.run([&](Batches& batches) { batches.trade(one, other); });
}

PyMethodDef METHODS[] = {
    {"instruction_sets", list_instruction_sets, METH_NOARGS, nullptr},
    {"create", create, METH_VARARGS, nullptr},
    {"digest", digest, METH_VARARGS, nullptr},
    {"copy", copy, METH_VARARGS, nullptr},
    {"compare", compare, METH_VARARGS, nullptr},
    {"collect", collect, METH_VARARGS, nullptr},
    {"pack", pack, METH_VARARGS, nullptr},
    {"unpack", unpack, METH_VARARGS, nullptr},
    {"swap", swap, METH_VARARGS, nullptr},
    {"overlay", overlay, METH_VARARGS, nullptr},
    {"select", select, METH_VARARGS, nullptr},
    {"merge", merge, METH_VARARGS, nullptr},
    {"trade", trade, METH_VARARGS, nullptr},
    {"whereabouts", dlpack::whereabouts, METH_VARARGS, nullptr},
    {},
};

PyModuleDef MODULE = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, 0, METHODS, nullptr, nullptr, nullptr, nullptr,
};

}  // namespace
}  // namespace sparsesync

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&sparsesync::MODULE); }
