// Stands in for `isa.cc`. $JAXNETS_TEST_SERVER is the command that starts the server.
#include <fcntl.h>
#include <spawn.h>
#include <unistd.h>

#include <mutex>

#include "wire.h"

namespace jaxnets {
namespace {

Wire start_server() {
  int down[2], up[2];
  const char* arguments[] = {"sh", "-c", "exec $JAXNETS_TEST_SERVER", nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (pipe2(down, O_CLOEXEC) || pipe2(up, O_CLOEXEC)) std::abort();
  posix_spawn_file_actions_adddup2(&actions, down[0], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, up[1], STDOUT_FILENO);
  if (posix_spawnp(nullptr, "sh", &actions, nullptr, const_cast<char**>(arguments), environ))
    std::abort();
  close(down[0]), close(up[1]);
  return {fdopen(up[0], "r"), fdopen(down[1], "w")};
}

const Wire server = start_server();
std::mutex mutex;
thread_local std::string last_name;  // of the kernel that was looked up, or that was listed

void forward(const Call& call) {
  const std::lock_guard lock(mutex);
  server.put(Message::kCall), server.put_text(last_name);
  for (const Array* arrays : {call.operands, call.results}) {
    for (const Array* array = arrays; array < arrays + Call::kMaxArrays; ++array) {
      server.put(*array), server.write(array->dims, array->rank * sizeof(Index));
      if (arrays == call.operands) server.write(array->data, bytes_of(*array));
    }
  }
  while (server.get<Message>() == Message::kAttribute) {
    server.put(call.number(server.get_text().c_str()));
  }
  for (const Array& result : call.results) server.read(result.data, bytes_of(result));
}

const char* ask(Message question, size_t i) {
  const std::lock_guard lock(mutex);
  server.put(question), server.put(i);
  last_name = server.get_text();
  return last_name.empty() ? nullptr : last_name.c_str();
}

}  // namespace

const Kernel* find_kernel(std::string_view name) {
  static const Kernel kernel{"", forward};
  last_name = name;
  return &kernel;
}

JAXNETS_EXPORT const char* jaxnets_isa_name(size_t i) { return ask(Message::kIsaName, i); }
JAXNETS_EXPORT const char* jaxnets_kernel_name(size_t i) { return ask(Message::kKernelName, i); }
JAXNETS_EXPORT void jaxnets_use_isa(size_t i) { ask(Message::kUseIsa, i); }

}  // namespace jaxnets
