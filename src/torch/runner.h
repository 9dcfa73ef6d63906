#pragma once

#include <atomic>

#include "torch/dispatcher.h"
#include "torch/frame.h"

namespace hotpass::torch {

/// A program with its code loaded. Several threads may run it at once.
class Runner {
public:
  Runner(Program program, std::shared_ptr<Host> host, bool may_tune);

  /// Takes one item for each of the graph's parameters, and gives one for each of its results.
  std::vector<Item> run(std::vector<Item> inputs);

  const Program& program() const { return program_; }

private:
  void load();
  void* entry_of(const Routine& routine, void* loaded) const;
  void* general_variant(size_t routine);

  void perform(Frame& frame, const Launch& launch);
  void perform(Frame& frame, const Product& product) const;
  void perform(Frame& frame, const Attend& step) const;
  void perform(Frame& frame, const Invoke& step) const;
  static void perform(Frame& frame, const Check& step);
  std::vector<Item> results(Frame& frame) const;

  Program program_;
  std::shared_ptr<Host> host_;
  bool may_tune_;
  std::vector<Item> held_;
  std::vector<void*> entries_;
  std::vector<std::atomic<void*>> general_entries_; ///< Compiled when a call first needs them.
  std::vector<cuda::Attention> attentions_;
  std::unordered_map<const Node*, Dispatched> dispatched_;
  std::vector<int> times_returned_; ///< For each buffer.
};

} // namespace hotpass::torch
