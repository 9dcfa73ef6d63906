// A GPU that computes nothing: CUDA 13's runtime and driver, cuBLASLt and cuDNN in one library to
// preload. Torch's real allocator runs on it. Work is only folded into a hash, in the order in
// which a GPU would run it, so that a replayed graph can be compared with launches. mock_gpu.py
// adds each function that only needs to succeed.

// NOLINTBEGIN: these are CUDA's names.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <regex>
#include <string>
#include <vector>

namespace {

constexpr int kCaptureUnsupported = 900, kCaptureInvalidated = 901;
constexpr size_t kMemory = size_t{80} << 30, kGranule = 2 << 20;

struct Dim {
  unsigned x, y, z;
};
struct Function {
  uint64_t name;
  std::vector<size_t> parameters; ///< Their bytes, if the code was PTX.
};
struct Graph {
  std::vector<uint64_t> nodes; ///< The hash of each.
  void* last = nullptr;        ///< A node is its position plus one.
  bool is_invalid = false;
};
struct KernelNode {
  const Function* function;
  Dim grid, block;
  unsigned shared_bytes;
  void** arguments;
};
struct LaunchConfig {
  Dim grid, block;
  size_t shared_bytes;
  void* stream;
};
struct Properties {
  char name[288];
  size_t memory, shared_per_block;
  int registers_per_block, warp_size;
  size_t pitch;
  int threads_per_block, block[3], grid[3];
  size_t constant_memory;
  int major, minor;
  size_t texture_alignments[2];
  int multiprocessors, textures[41];
  size_t surface_alignment;
  int bus[9], cache_bytes, persisting_bytes, threads_per_multiprocessor, features[3];
  size_t shared_per_multiprocessor;
  int registers_per_multiprocessor;
};

std::recursive_mutex& mutex = *new std::recursive_mutex;
auto& captures = *new std::map<void*, Graph*>;
auto& blocks = *new std::map<char*, size_t>;
thread_local LaunchConfig configured;
thread_local void* cudnn_stream;

uint64_t fold(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15 + 1;
  return hash ^ hash >> 29;
}

template <class... Words> uint64_t hash_of(Words... words) {
  uint64_t hash = 0;
  ((hash = fold(hash, (uint64_t)words)), ...);
  return hash;
}

uint64_t hash_kernel(const Function* function, Dim grid, Dim block, void** arguments) {
  uint64_t hash = hash_of(function->name, grid.x, grid.y, grid.z, block.x, block.y);
  for (size_t k = 0; k < function->parameters.size(); ++k)
    hash =
        fold(hash, std::hash<std::string_view>()({(char*)arguments[k], function->parameters[k]}));
  return hash;
}

char* memory() {
  static void* start = mmap(nullptr, 2 * kMemory, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return (char*)(((uintptr_t)start + kGranule) / kGranule * kGranule);
}

bool is_on_device(const void* address) { return size_t((char*)address - memory()) < 2 * kMemory; }

} // namespace

extern "C" {

// For the tests to read and set.
uint64_t mock_trace, mock_launches, mock_replays, mock_updates, mock_captures, mock_broken;
uint64_t mock_refuses_captures, mock_capture_microseconds;

static int submit(void* stream, uint64_t work) {
  std::scoped_lock lock(mutex);
  auto capture = captures.find(stream);
  if (capture == captures.end()) return mock_trace = fold(mock_trace, work), ++mock_launches, 0;
  Graph& graph = *capture->second;
  graph.nodes.push_back(work);
  graph.last = (void*)graph.nodes.size();
  return graph.is_invalid ? kCaptureInvalidated : 0;
}

/// Waits for one stream, or with null for all.
static int wait_for(void* const* stream) {
  std::scoped_lock lock(mutex);
  int status = 0;
  for (auto [captured, graph] : captures) {
    if (stream != nullptr && captured != *stream) continue;
    graph->is_invalid = true, ++mock_broken;
    status = kCaptureUnsupported;
  }
  return status;
}

void* dlopen(const char* name, int mode) {
  static auto real = (void* (*)(const char*, int))dlsym(RTLD_NEXT, "dlopen");
  for (const char* mocked : {"libcublasLt.so.13", "libcudnn.so.9"}) {
    if (name != nullptr && strcmp(name, mocked) == 0) name = "libcuda.so.1";
  }
  return real(name, mode); // As a tail call, this keeps the caller's search path.
}

// The device.
int cuGetExportTable() { return 1; } // NVRTC looks for the driver's own cache.
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cudaGetDeviceCount(int* count) { return *count = 1, 0; }
int cudaGetDevice(int* device) { return *device = 0; }
int cudaDriverGetVersion(int* version) { return *version = 13020, 0; }
int cudaRuntimeGetVersion(int* version) { return *version = 13000, 0; }
int cuDevicePrimaryCtxGetState(int, unsigned*, int* is_active) { return *is_active = 1, 0; }
int cuCtxGetCurrent(long* context) { return *context = 1, 0; }
int cudaDeviceGetAttribute(int* value, int, int) { return *value = 1024, 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count) { return *count = 2, 0; }
int cudaFuncGetAttributes(int* to, void*) { // From the most threads to the binary's version.
  return to[6] = 1024, to[7] = 32, to[8] = to[9] = 90, 0;
}
const char* cudaGetErrorString(int) { return "refused by the mock"; }
const char* cudaGetErrorName(int) { return "mock"; }
int cudaGetDeviceProperties(Properties* to, int) {
  *to = {"Mock",
         kMemory,
         48 << 10,
         65536,
         32,
         0,
         1024,
         {1024, 1024, 64},
         {INT32_MAX, 65535, 65535},
         65536,
         9,
         0,
         {},
         132,
         {},
         0,
         {},
         50 << 20,
         0,
         2048,
         {},
         228 << 10,
         65536};
  return 0;
}
int cudaGetDriverEntryPointByVersion(const char* name, void** function, int, long, int* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = (void*)cuGetExportTable;
  if (status != nullptr) *status = 0;
  return 0;
}
int cudaDeviceSynchronize() { return wait_for(nullptr); }
int cudaStreamSynchronize(void* stream) { return wait_for(&stream); }
int cuStreamCreate(void** stream) { return *stream = new int, 0; }
int cudaStreamCreateWithPriority(void** stream) { return cuStreamCreate(stream); }
int cudaEventCreateWithFlags(void** event) { return cuStreamCreate(event); }

// Memory, at the first address that has room. What a capture allocates lies apart.
int cudaMalloc(void** to, size_t bytes) {
  std::scoped_lock lock(mutex);
  char* start = memory() + (captures.empty() ? 0 : kMemory);
  char* place = start;
  for (auto next = blocks.lower_bound(start); next != blocks.end() && next->first < place + bytes;
       ++next) {
    place = next->first + next->second;
  }
  if (place + bytes > start + kMemory - kGranule) return 2;
  blocks[place] = (bytes + kGranule - 1) / kGranule * kGranule;
  return *to = place, 0;
}
int cudaFree(char* block) { return std::scoped_lock(mutex), blocks.erase(block), 0; }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = kMemory, 0; }
int cuMemHostAlloc(void** to, size_t bytes) { return *to = calloc(bytes, 1), 0; }
int cudaHostAlloc(void** to, size_t bytes) { return cuMemHostAlloc(to, bytes); }
int cudaPointerGetAttributes(int* to, void* address) {
  return to[0] = is_on_device(address) ? 2 : 0, to[1] = 0;
}
int cudaMemcpyAsync(void* to, void*, size_t bytes, int, void* stream) {
  if (!is_on_device(to)) return memset(to, 0, bytes), 0;
  return submit(stream, hash_of(bytes));
}
int cudaMemsetAsync(void*, int, size_t bytes, void* stream) { return submit(stream, bytes); }
int cuMemsetD32Async(void* to, int, size_t, void* stream) { return submit(stream, hash_of(to)); }

// Torch's kernels, whose parameters are not known.
int __cudaPushCallConfiguration(Dim grid, Dim block, size_t bytes, void* stream) {
  return configured = {grid, block, bytes, stream}, 0;
}
int __cudaPopCallConfiguration(Dim* grid, Dim* block, size_t* bytes, void** stream) {
  *grid = configured.grid, *block = configured.block, *bytes = 0, *stream = configured.stream;
  return 0;
}
int __cudaGetKernel(void** kernel, void* function) { return *kernel = function, 0; }
int cudaLaunchKernel(void* kernel, Dim grid, Dim, void**, size_t, void* stream) {
  return submit(stream, hash_of(kernel, grid.x));
}
int __cudaLaunchKernel(void* kernel, Dim grid, Dim block, void**, size_t, void* stream) {
  return cudaLaunchKernel(kernel, grid, block, nullptr, 0, stream);
}
int cudaLaunchKernelExC(const LaunchConfig* config, void* kernel) {
  return submit(config->stream, hash_of(kernel, config->grid.x));
}

// Our kernels.
int cuModuleLoadData(std::string** module, const char* image) {
  return *module = new std::string(image), 0;
}
int cuModuleGetFunction(Function** to, const std::string* module, const char* name) {
  *to = new Function{std::hash<std::string>()(name)};
  size_t entry = module->find(std::string(".entry ") + name);
  if (entry == std::string::npos) return 0;
  std::string list = module->substr(entry, module->find(')', entry) - entry);
  static const std::regex parameter(R"(\.[bufs](\d+) [^,\[]*(?:\[(\d+)\])?)");
  for (std::sregex_iterator it(list.begin(), list.end(), parameter), end; it != end; ++it)
    (*to)->parameters.push_back(stoi((*it)[1]) / 8 * ((*it)[2].matched ? stoi((*it)[2]) : 1));
  return 0;
}
int cuLaunchKernel(const Function* function, unsigned x, unsigned y, unsigned z, unsigned across,
                   unsigned down, unsigned, unsigned, void* stream, void** arguments) {
  return submit(stream, hash_kernel(function, {x, y, z}, {across, down}, arguments));
}
int cuLaunchKernelEx(const LaunchConfig* config, const Function* function, void** arguments) {
  return submit(config->stream, hash_kernel(function, config->grid, config->block, arguments));
}

// Graphs.
int cuStreamBeginCapture_v2(void* stream) {
  {
    std::scoped_lock lock(mutex);
    if (mock_refuses_captures || stream == nullptr || !captures.emplace(stream, new Graph).second)
      return kCaptureUnsupported;
  }
  return usleep(mock_capture_microseconds), 0;
}
int cuStreamGetCaptureInfo_v2(void* stream, int* status, uint64_t*, Graph** graph, void*** last,
                              size_t* count) {
  std::scoped_lock lock(mutex);
  auto capture = captures.find(stream);
  *status = capture == captures.end() ? 0 : capture->second->is_invalid ? 2 : 1;
  if (*status == 1 && graph != nullptr) *graph = capture->second;
  if (*status == 1 && last != nullptr)
    *last = &capture->second->last, *count = capture->second->last != nullptr;
  return 0;
}
int cuStreamIsCapturing(void* stream, int* status) {
  return cuStreamGetCaptureInfo_v2(stream, status, nullptr, nullptr, nullptr, nullptr);
}
int cudaStreamIsCapturing(void* stream, int* status) { return cuStreamIsCapturing(stream, status); }
int cudaStreamGetCaptureInfo(void* stream, int* status) {
  return cuStreamIsCapturing(stream, status);
}
int cuGraphGetNodes(Graph* graph, void**, size_t* count) { return *count = graph->nodes.size(), 0; }
int cuStreamEndCapture(void* stream, Graph** to) {
  std::scoped_lock lock(mutex);
  std::unique_ptr<Graph> graph(captures.extract(stream).mapped());
  *to = graph->is_invalid ? nullptr : graph.release();
  return *to == nullptr ? kCaptureInvalidated : 0;
}
int cuGraphInstantiateWithFlags(Graph** to, const Graph* graph) {
  return *to = new Graph(*graph), ++mock_captures, 0;
}
int cuGraphExecKernelNodeSetParams(Graph* graph, size_t node, const KernelNode* kernel) {
  graph->nodes.at(node - 1) =
      hash_kernel(kernel->function, kernel->grid, kernel->block, kernel->arguments);
  return ++mock_updates, 0;
}
int cuGraphLaunch(const Graph* graph, void*) {
  std::scoped_lock lock(mutex);
  for (uint64_t work : graph->nodes) mock_trace = fold(mock_trace, work);
  return ++mock_replays, 0;
}
int cuGraphDestroy(Graph* graph) { return delete graph, 0; }
int cuGraphExecDestroy(Graph* graph) { return delete graph, 0; }

// cuBLASLt has one algorithm. A layout is the hash of its sizes.
int cublasLtMatrixLayoutCreate(uint64_t* to, int type, uint64_t rows, uint64_t columns, long step) {
  return *to = hash_of(type, rows, columns, step), 0;
}
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  return *found = 1, 0;
}
int cublasLtMatmul(void*, void*, void*, void* a, void* a_layout, void* b, void* b_layout, void*,
                   void* c, void*, void* d, void*, void*, void* workspace, size_t, void* stream) {
  return submit(stream, hash_of(a, a_layout, b, b_layout, c, d, workspace));
}

// cuDNN has one engine. A descriptor is the hash of the addresses that it has been given.
int cudnnCreate(void** handle) { return cuStreamCreate(handle); }
size_t cudnnGetVersion() { return 99900; }
int cudnnSetStream(void*, void* stream) { return cudnn_stream = stream, 0; }
int cudnnBackendCreateDescriptor(int, uint64_t** to) { return *to = new uint64_t(0), 0; }
int cudnnBackendDestroyDescriptor(uint64_t* descriptor) { return delete descriptor, 0; }
int cudnnBackendSetAttribute(uint64_t* descriptor, int, int type, int64_t count, uint64_t* values) {
  constexpr int kPointer = 6;
  for (int64_t k = 0; k < count && type == kPointer; ++k)
    *descriptor = fold(*descriptor, values[k]);
  return 0;
}
int cudnnBackendGetAttribute(void*, int, int, int64_t, int64_t* count, void*) {
  return *count = 1, 0;
}
int cudnnBackendExecute(void*, void*, uint64_t* pack) { return submit(cudnn_stream, *pack); }
}
// NOLINTEND
