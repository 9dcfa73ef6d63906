#include <pthread.h>

#include <thread>

#include "graphs.h"
#include "program/compilation.h"

namespace hotpass {
namespace {

#ifdef __OPTIMIZE__
constexpr int kNodes = 100'000;
#else
constexpr int kNodes = 10'000; // An unoptimised build is ten times as slow.
#endif
const std::map<char, std::string> kTypes{{'X', "f32[8]{1}"}};

/// Compiles forward on a thread with 1 MB of stack, which a frame for each node would overflow.
size_t actions_on_a_small_stack(const std::string& text) {
  struct Job {
    const std::string& text;
    size_t actions = 0;
  } job{text};
  auto run = [](void* argument) -> void* {
    Job& job = *static_cast<Job*>(argument);
    Options options = test_options();
    options.verify = false;
    job.actions = Compilation(job.text, options).forward().actions.size();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, size_t{1} << 20);
  pthread_t thread{};
  if (pthread_create(&thread, &attributes, run, &job) == 0) pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
  return job.actions;
}

TEST(Strain, ALongChainFitsOnASmallStack) {
  std::string text = "func @main(%0: $X) tangents(%g: $X) {";
  for (int k = 0; k < kNodes; ++k) text += str('%', k + 1, ": $X = neg(%", k, ")\n");
  text += str("%y: $X = buffer(%", kNodes, ") %m: $X = mul(%g, %", kNodes - 1,
              ") backward %d: $X = buffer(%m) backward return (%y) gradients (%d) }");
  EXPECT_GT(actions_on_a_small_stack(with_types(text, kTypes)), 1U);
}

TEST(Strain, ThreadsCompileTheSameKernels) {
  auto listing = [](int hint) {
    std::string text = softmax_graph("cuda:0");
    text.replace(text.find("4096"), 4, str(hint)); // A symbol that no other test has made.
    return Compilation(text, test_options()).backward({}).routines.at(0)->text;
  };
  std::vector<std::string> results(4);
  std::vector<std::thread> threads;
  threads.reserve(results.size());
  for (std::string& result : results) threads.emplace_back([&] { result = listing(4097); });
  for (std::thread& thread : threads) thread.join();
  for (const std::string& result : results) EXPECT_EQ(result, listing(4097));
}

} // namespace
} // namespace hotpass
