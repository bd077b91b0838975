// The Python binding. It trusts its pointers: native.py checks every tensor first.
#include <Python.h>

#include <new>

#include "call.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace wholebatch {
namespace {

struct Kernel {
  const char* name;
  void (*run)(const Call&);
};

// The kernels that this processor can run, best first.
std::vector<Kernel> usable() {
  std::vector<Kernel> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  unsigned a, b, c = 0, d;
  __get_cpuid(1, &a, &b, &c, &d);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (c & bit_F16C)) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
      found.push_back({"avx512", run_avx512});
    found.push_back({"avx2", run_avx2});
  }
#endif
  found.push_back({"baseline", run_baseline});
  return found;
}

const std::vector<Kernel> kernels = usable();

// Streaming stores were measured to pay past this on an EPYC and a Xeon. More cores bring more cache.
i64 stream_above([[maybe_unused]] int threads) {
#if defined(__x86_64__)
  return i64(24000000) * ((threads + 7) / 8);
#else
  return 0;
#endif
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyTuple_New(kernels.size());
  for (size_t i = 0; names && i < kernels.size(); ++i) {
    PyObject* name = PyUnicode_FromString(kernels[i].name);
    if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
  }
  return names;
}

PyObject* run(PyObject*, PyObject* args) {
  int kernel, dtype, reduce, threads;
  long long n, c, s;
  unsigned long long launch, x, dy, out, weight, bias, moments, sum_dy, sum_dy_xhat, residual;
  double eps;
  float low, high;
  if (!PyArg_ParseTuple(args, "iKiiLLLKKKKKKKKpdKff", &kernel, &launch, &threads, &dtype, &n, &c, &s, &x, &dy, &out,
                        &weight, &bias, &moments, &sum_dy, &sum_dy_xhat, &reduce, &eps, &residual, &low, &high))
    return nullptr;
  if (size_t(kernel) >= kernels.size() || dtype < kFloat32 || dtype > kFloat16 || n < 1 || c < 1 || s < 1 ||
      threads < 1 || !x || !moments || (dy && !(sum_dy && sum_dy_xhat))) {
    PyErr_SetString(PyExc_ValueError, "the native kernel was given an empty or incomplete call");
    return nullptr;
  }
  const Call call{Dtype(dtype), n, c, s, (const void*)x, (const void*)dy, (void*)out, (const float*)weight,
                  (const float*)bias, (double*)moments, (float*)sum_dy, (float*)sum_dy_xhat, bool(reduce), eps,
                  threads, (Launch)launch, stream_above(threads), (const void*)residual, low, high};
  bool fitted = true;
  Py_BEGIN_ALLOW_THREADS
  try {
    kernels[kernel].run(call);
  } catch (const std::bad_alloc&) {
    fitted = false;
  }
  Py_END_ALLOW_THREADS
  return fitted ? Py_BuildValue("") : PyErr_NoMemory();
}

// torch.lerp, which works from the nearer end.
float moved(float from, double target, float rate) {
  const float to = float(target);
  return rate < 0.5f ? from + rate * (to - from) : to - (1 - rate) * (to - from);
}

// One layer's running statistics. It writes only if all would be finite and the count is above 1.
PyObject* update(PyObject*, PyObject* args) {
  unsigned long long at_mean, at_variance, at_updates, at_moments;
  long long c;
  int cumulative;
  float rate;
  if (!PyArg_ParseTuple(args, "KKKKLpf", &at_mean, &at_variance, &at_updates, &at_moments, &c, &cumulative, &rate))
    return nullptr;
  if (c < 1 || !at_mean || !at_variance || !at_moments || (cumulative && !at_updates)) {
    PyErr_SetString(PyExc_ValueError, "the native kernel was given an empty or incomplete update");
    return nullptr;
  }
  float* const buffers[] = {(float*)at_mean, (float*)at_variance};
  const double* const moments = (const double*)at_moments;
  i64* const updates = (i64*)at_updates;
  if (cumulative) rate = 1 / float(*updates + 1);
  int sound = moments[0] > 1;
  for (int row = 0; row < 2; ++row)
    for (i64 i = 0; i < c; ++i) sound &= std::abs(moved(buffers[row][i], moments[(row + 1) * c + i], rate)) < INFINITY;
  for (int row = 0; sound && row < 2; ++row)
    for (i64 i = 0; i < c; ++i) buffers[row][i] = moved(buffers[row][i], moments[(row + 1) * c + i], rate);
  if (updates) *updates += sound;
  return Py_BuildValue("");
}

PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, "The instruction sets that this processor has, best first."},
    {"run", run, METH_VARARGS, "Runs one or two passes over raw memory."},
    {"update", update, METH_VARARGS, "Moves one layer's running statistics towards some moments."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cpu", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace wholebatch

PyMODINIT_FUNC PyInit__cpu() {
  PyObject* module = PyModule_Create(&wholebatch::definition);
#ifdef Py_GIL_DISABLED
  if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);  // it has no state
#endif
  return module;
}
