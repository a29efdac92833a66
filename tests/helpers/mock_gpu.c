// Stands in for libcuda.so.1 and libamdhip64.so.7, under IREE's real drivers. Memory is the host's,
// and a hook runs the kernels. It refuses what NVIDIA's driver refuses: work with no context, and
// mixing two GPUs' streams, events and functions. Each line of MOCK_LOG starts with the current GPU.
//
// MOCK_GPUS is their number, MOCK_NO_PEERS keeps them apart, and MOCK_FAIL names a call that fails.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, ILLEGAL_ADDRESS = 700,
       DRIVER_MISMATCH = 803, HOST = -1, MANAGED = -2, UNKNOWN = -3, MOST_REGIONS = 65536 };
typedef struct { long gpu; char name[120]; } Handle;
typedef struct { char *start; size_t size; long gpu; } Region;

static __thread long current = -1, stack[16], depth;  // a ring, as IREE pushes more than it pops
static Region regions[MOST_REGIONS];
static int region_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FILE *log_file;
int (*launch_hook)(const char *name, long gpu, unsigned x, unsigned y, unsigned z,
                   unsigned threads, unsigned shared, void **arguments);

#define LOG(format, ...) \
  (log_file && fprintf(log_file, "%ld " format "\n", current, ##__VA_ARGS__) && fflush(log_file))
#define REQUIRE(condition, status) \
  if (!(condition)) return LOG("error %s %d", __func__, status), status
#define MAY_FAIL(status) \
  REQUIRE(!getenv("MOCK_FAIL") || strcmp(getenv("MOCK_FAIL"), __func__), status)
#define ALIAS(name, other) int name() __attribute__((alias(#other)));

void mock_note(const char *text) { LOG("note %s", text); }

long mock_owner(char *address) {
  for (int n = 0; n < region_count; n++)
    if (address >= regions[n].start && address < regions[n].start + regions[n].size)
      return regions[n].gpu;
  return UNKNOWN;
}

static char are_peers[16][16];

int mock_reaches(long gpu, char *address) {
  long owner = mock_owner(address);
  return owner == gpu || owner == MANAGED || (owner >= 0 && are_peers[gpu][owner]);
}

static int create(Handle **handle) {
  REQUIRE(current >= 0, INVALID_CONTEXT);
  (*handle = calloc(1, sizeof(Handle)))->gpu = current;
  return 0;
}

static int allocate(const char *kind, void **address, size_t size, long gpu, unsigned flags) {
  REQUIRE(current >= 0, INVALID_CONTEXT);
  *address = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  pthread_mutex_lock(&lock);
  int n = 0;
  while (n < region_count && regions[n].size) n++;
  regions[n] = (Region){*address, size, gpu};
  region_count += n == region_count;
  pthread_mutex_unlock(&lock);
  LOG("allocate %s %zu %u", kind, size, flags);
  return 0;
}

static int succeed() { return 0; }

static const char *name_of(int status) {
  return status == OUT_OF_MEMORY     ? "CUDA_ERROR_OUT_OF_MEMORY"
         : status == DRIVER_MISMATCH ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
         : status == INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT"
         : status == INVALID_HANDLE  ? "CUDA_ERROR_INVALID_HANDLE"
                                     : "CUDA_ERROR_ILLEGAL_ADDRESS";
}

int cuGetErrorName(int status, const char **name) { return *name = name_of(status), 0; }
ALIAS(cuGetErrorString, cuGetErrorName)

int cuInit(unsigned flags) {
  if (!log_file && getenv("MOCK_LOG")) log_file = fopen(getenv("MOCK_LOG"), "a");
  MAY_FAIL(DRIVER_MISMATCH);
  return 0;
}
int cuDriverGetVersion(int *version) { return *version = 12040, 0; }
int cuDeviceGetCount(int *count) { return *count = atoi(getenv("MOCK_GPUS") ?: "1"), 0; }
int cuDeviceGet(int *device, int number) { return *device = number, 0; }
int cuDeviceGetName(char *name, int size, int gpu) { return snprintf(name, size, "mock %d", gpu), 0; }
int cuDeviceGetUuid(char *uuid, int gpu) { return memset(uuid, gpu + 1, 16), 0; }
int cuDeviceGetAttribute(int *value, int attribute, int gpu) {  // 97 is the most shared memory
  return *value = attribute == 97 ? 232448 : attribute <= 4 ? 1024 : 1, 0;
}
int cuDeviceCanAccessPeer(int *can, int gpu, int peer) { return *can = !getenv("MOCK_NO_PEERS"), 0; }

int cuDevicePrimaryCtxRetain(long *context, int gpu) { return *context = gpu + 1, 0; }
int cuCtxSetCurrent(long context) { return current = context - 1, 0; }
int cuCtxGetCurrent(long *context) { return *context = current + 1, 0; }
int cuCtxPushCurrent(long context) { return stack[depth++ % 16] = current, cuCtxSetCurrent(context); }
int cuCtxPopCurrent(long *context) { return current = stack[--depth % 16], 0; }
int cuCtxEnablePeerAccess(long peer, unsigned flags) {
  REQUIRE(current >= 0 && !getenv("MOCK_NO_PEERS"), INVALID_CONTEXT);
  return are_peers[current][peer - 1] = 1, LOG("peer %ld", peer - 1), 0;
}

int cuStreamCreate(Handle **stream) { return create(stream); }
int cuEventCreate(Handle **event) { return create(event); }
int cuEventRecord(Handle *event, Handle *stream) {
  REQUIRE(event->gpu == stream->gpu, INVALID_HANDLE);
  return 0;
}
int cuEventSynchronize(Handle *event) { return usleep(rand() % 300), 0; }  // shakes out races
int cuLaunchHostFunc(Handle *stream, void (*function)(void *), void *data) { return function(data), 0; }

int cuMemAlloc(void **address, size_t size) {
  MAY_FAIL(OUT_OF_MEMORY);
  return allocate("device", address, size, current, 0);
}
int cuMemAllocManaged(void **address, size_t size) { return allocate("managed", address, size, MANAGED, 0); }
int cuMemHostAlloc(void **address, size_t size, unsigned flags) {
  return allocate("host", address, size, HOST, flags);
}
int cuMemPoolCreate(Handle **pool) { return create(pool); }
int cuMemAllocFromPoolAsync(void **address, size_t size, Handle *pool) {
  return allocate("pool", address, size, pool->gpu, 0);
}
int cuMemFree(void *address) {
  REQUIRE(current >= 0, INVALID_CONTEXT);
  pthread_mutex_lock(&lock);
  for (int n = 0; n < region_count; n++)
    if (regions[n].start == address && regions[n].size) {
      LOG("free %zu", regions[n].size);
      munmap(address, regions[n].size), regions[n].size = 0;
    }
  return pthread_mutex_unlock(&lock), 0;
}
ALIAS(cuMemFreeHost, cuMemFree) ALIAS(cuMemFreeAsync, cuMemFree)
int cuMemHostGetDevicePointer(void **device, void *host) { return *device = host, 0; }

int cuMemcpyAsync(void *target, void *source, size_t size) {
  LOG("copy %zu %ld %ld", size, mock_owner(source), mock_owner(target));
  return memmove(target, source, size), 0;
}
ALIAS(cuMemcpyHtoDAsync, cuMemcpyAsync)
int cuMemsetD8Async(char *target, char value, size_t count) {
  return LOG("fill %zu", count), memset(target, value, count), 0;
}
int cuMemsetD16Async(short *target, short value, size_t count) {
  for (size_t n = 0; n < count; n++) target[n] = value;
  return LOG("fill %zu", 2 * count), 0;
}
int cuMemsetD32Async(int *target, int value, size_t count) {
  for (size_t n = 0; n < count; n++) target[n] = value;
  return LOG("fill %zu", 4 * count), 0;
}

int cuModuleLoadDataEx(Handle **module) { return LOG("module"), create(module); }
int cuModuleGetFunction(Handle **function, Handle *module, char *name) {
  REQUIRE(module->gpu == current, INVALID_HANDLE);
  return create(function), strncpy((*function)->name, name, sizeof(*function)->name - 1), 0;
}
int cuLaunchKernel(Handle *function, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b,
                   unsigned c, unsigned shared, Handle *stream, void **arguments) {
  MAY_FAIL(ILLEGAL_ADDRESS);
  REQUIRE(function->gpu == current && stream->gpu == current, INVALID_HANDLE);
  LOG("launch %s", function->name);
  REQUIRE(!launch_hook || !launch_hook(function->name, current, x, y, z, a * b * c, shared, arguments),
          ILLEGAL_ADDRESS);
  return 0;
}
int cuGraphInstantiate() { return LOG("instantiate"), 0; }
int cuGraphLaunch() { return LOG("graph"), 0; }

int cuGetProcAddress(const char *name, void **function) {
  Dl_info self;
  dladdr(succeed, &self);
  return *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name) ?: (void *)succeed, 0;
}

#ifdef HIP
const char *hipGetErrorName(int status) { return status == OUT_OF_MEMORY ? "hipErrorOutOfMemory" : "hipErrorUnknown"; }
const char *hipGetErrorString(int status) { return hipGetErrorName(status); }
int hipInit(unsigned flags) { return current = 0, cuInit(flags); }
int hipSetDevice(int gpu) { return current = gpu, 0; }
int hipDeviceGetAttribute(int *value, int attribute, int gpu) { return *value = 163840, 0; }
int hipDeviceEnablePeerAccess(int peer) { return cuCtxEnablePeerAccess(peer + 1, 0); }
int hipFuncGetAttribute(int *value) { return *value = 1024, 0; }
int hipFree(void *address) { return current += current < 0, cuMemFree(address); }  // HIP has a default
ALIAS(hipCtxSetCurrent, cuCtxSetCurrent) ALIAS(hipCtxGetCurrent, cuCtxGetCurrent)
ALIAS(hipCtxPushCurrent, cuCtxPushCurrent) ALIAS(hipCtxPopCurrent, cuCtxPopCurrent)
ALIAS(hipDeviceCanAccessPeer, cuDeviceCanAccessPeer) ALIAS(hipDeviceGet, cuDeviceGet)
ALIAS(hipDeviceGetName, cuDeviceGetName) ALIAS(hipDeviceGetUuid, cuDeviceGetUuid)
ALIAS(hipDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain) ALIAS(hipGetDeviceCount, cuDeviceGetCount)
ALIAS(hipEventCreate, cuEventCreate) ALIAS(hipEventCreateWithFlags, cuEventCreate)
ALIAS(hipEventRecord, cuEventRecord) ALIAS(hipEventSynchronize, cuEventSynchronize)
ALIAS(hipStreamCreateWithFlags, cuStreamCreate) ALIAS(hipLaunchHostFunc, cuLaunchHostFunc)
ALIAS(hipMalloc, cuMemAlloc) ALIAS(hipMallocAsync, cuMemAlloc) ALIAS(hipMallocManaged, cuMemAllocManaged)
ALIAS(hipHostMalloc, cuMemHostAlloc) ALIAS(hipHostGetDevicePointer, cuMemHostGetDevicePointer)
ALIAS(hipFreeAsync, hipFree) ALIAS(hipHostFree, hipFree) ALIAS(hipMemPoolCreate, cuMemPoolCreate)
ALIAS(hipMallocFromPoolAsync, cuMemAllocFromPoolAsync) ALIAS(hipMemcpy, cuMemcpyAsync)
ALIAS(hipMemcpyAsync, cuMemcpyAsync) ALIAS(hipMemcpyHtoDAsync, cuMemcpyAsync)
ALIAS(hipMemset, cuMemsetD8Async) ALIAS(hipMemsetAsync, cuMemsetD8Async)
ALIAS(hipMemsetD8Async, cuMemsetD8Async) ALIAS(hipMemsetD16Async, cuMemsetD16Async)
ALIAS(hipMemsetD32Async, cuMemsetD32Async) ALIAS(hipModuleLoadData, cuModuleLoadDataEx)
ALIAS(hipModuleLoadDataEx, cuModuleLoadDataEx) ALIAS(hipModuleGetFunction, cuModuleGetFunction)
ALIAS(hipModuleLaunchKernel, cuLaunchKernel)
#define IDLE(name) ALIAS(name, succeed)
IDLE(hipDevicePrimaryCtxRelease) IDLE(hipEventDestroy) IDLE(hipEventElapsedTime) IDLE(hipEventQuery)
IDLE(hipFuncSetAttribute) IDLE(hipGetLastError) IDLE(hipGraphAddEmptyNode) IDLE(hipGraphCreate)
IDLE(hipGraphAddEventRecordNode) IDLE(hipGraphAddKernelNode) IDLE(hipGraphAddMemsetNode)
IDLE(hipGraphDestroy) IDLE(hipGraphExecDestroy) IDLE(hipGraphInstantiate) IDLE(hipGraphLaunch)
IDLE(hipHostRegister) IDLE(hipHostUnregister) IDLE(hipLaunchKernel) IDLE(hipMemPoolDestroy)
IDLE(hipMemPoolGetAttribute) IDLE(hipMemPoolSetAttribute) IDLE(hipMemPoolTrimTo)
IDLE(hipMemPrefetchAsync) IDLE(hipModuleGetGlobal) IDLE(hipModuleUnload) IDLE(hipStreamDestroy)
IDLE(hipStreamSynchronize) IDLE(hipStreamWaitEvent)
#endif
