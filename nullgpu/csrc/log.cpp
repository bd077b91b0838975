// Logs the null device's launches and waits, and the arguments of the innermost operator around each launch.
// Build it with NDEBUG, as PyTorch is: that changes RecordFunction's layout.
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <ctime>
#include <mutex>
#include <sstream>

extern "C" void nullgpu_listen(void*);

namespace {

struct Call { long id; std::string inputs; bool launched = false; };
thread_local std::vector<Call> calls;
std::atomic<long> next_id{0};
at::CallbackHandle callback = 0;

struct Launch { const char* name; double seconds; long call; const void *captured, *replayed; };
std::mutex lock;
std::vector<Launch> launches;
std::string operators, text;

std::string json(const c10::IValue& x);

template <class List> std::string json_list(const List& items) {
  std::string out;
  for (const auto& item : items) out += (out.empty() ? "" : ",") + json(c10::IValue(item));
  return "[" + out + "]";
}

std::string json(const c10::IValue& x) {
  if (x.isBool() || x.isInt()) return std::to_string(x.isInt() ? x.toInt() : x.toBool());
  if (x.isList()) return json_list(x.toListRef());
  if (!x.isTensor()) return "null";
  const at::Tensor& t = x.toTensor();
  if (!t.defined() || t.layout() != at::kStrided || t.is_nested() ||
      t.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) return "null";
  return "{\"shape\":" + json_list(t.sizes()) + ",\"strides\":" + json_list(t.strides()) + ",\"itemsize\":" +
         std::to_string(t.itemsize()) + ",\"cuda\":" + std::to_string(t.is_cuda()) + "}";
}

void hear(const char* name, const void* captured, const void* replayed) {
  timespec now;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
  if (name && !calls.empty()) calls.back().launched = true;
  std::lock_guard guard(lock);
  launches.push_back({name, now.tv_sec + now.tv_nsec * 1e-9, calls.empty() ? 0 : calls.back().id, captured, replayed});
}

}  // namespace

extern "C" void log_enter(const char* inputs) { calls.push_back({++next_id, inputs}); }

extern "C" void log_leave(const char* name, const char* outputs) {
  std::lock_guard guard(lock);
  if (const Call& call = calls.back(); call.launched)
    operators += (operators.empty() ? "\"" : ",\"") + std::to_string(call.id) + "\":[\"" + name + "\"," +
        call.inputs + "," + outputs + "]";
  calls.pop_back();
}

extern "C" void log_start(int with_operators) {
  nullgpu_listen(reinterpret_cast<void*>(hear));
  auto enter = [](const at::RecordFunction& f) {
    return log_enter(json_list(f.inputs()).c_str()), std::unique_ptr<at::ObserverContext>();
  };
  auto leave = [](const at::RecordFunction& f, at::ObserverContext*) {
    log_leave(f.name(), json_list(f.outputs()).c_str());
  };
  auto watcher =
      at::RecordFunctionCallback(enter, leave).needsInputs(true).needsOutputs(true).scopes({at::RecordScope::FUNCTION});
  if (with_operators) callback = at::addGlobalCallback(watcher);
}

extern "C" const char* log_stop() {
  nullgpu_listen(nullptr);
  if (callback) at::removeCallback(std::exchange(callback, 0));
  std::ostringstream out;
  out << std::fixed << "[{" << std::exchange(operators, "") << "},[";
  for (const Launch& x : launches)
    out << (&x == launches.data() ? "[\"" : ",[\"") << (x.name ? x.name : "") << "\"," << x.seconds << ",\""
        << x.call << "\"," << uintptr_t(x.captured) << "," << uintptr_t(x.replayed) << "]";
  launches.clear();
  return (text = out.str() + "]]").c_str();
}
