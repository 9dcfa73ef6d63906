#pragma once

// What the tests of graphs share.

#include <gtest/gtest.h>

#include "ir/target.h"
#include "ir/text.h"

namespace hotpass {

/// `text`, with each `$X` replaced by the tensor type that `types` gives X, on `device`.
inline std::string with_types(std::string_view text, const std::map<char, std::string>& types,
                              std::string_view device = "cpu") {
  std::string result;
  for (size_t k = 0; k < text.size(); ++k)
    result += text[k] == '$' ? str(types.at(text[++k]), '@', device) : str(text[k]);
  return result;
}

/// A CPU with AVX2, and an H100.
inline Options test_options() {
  return {.targets = {{-1, {.vector_bytes = 32}},
                      {0, {.cuda = true, .capability = 90, .processors = 132}}},
          .verify = true};
}

inline std::vector<const Node*> nodes_of(const Graph& graph, Op op) {
  std::vector<const Node*> found;
  for (const auto& node : graph.nodes()) {
    if (node->op == op) found.push_back(node.get());
  }
  return found;
}

inline int count(const Graph& graph, Op op) { return static_cast<int>(nodes_of(graph, op).size()); }

inline int count(const Graph& graph, Math math) {
  return static_cast<int>(std::ranges::count(nodes_of(graph, Op::pointwise), math, &Node::math));
}

/// The message of the `Error` that `action` throws.
template <class Action> std::string error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

// Joint graphs as the front end writes them, with `rows` rows.

inline std::string layer_norm_graph(std::string_view device) {
  return with_types(
      R"(symbol rows min 2 hint 4096
func @main(%x: $X, %w: $W, %b: $W) tangents(%g: $X) {
  %y: $X, %mean: $R, %scale: $R = aten.native_layer_norm.default(%x, [768], %w, %b, 1e-05)
  %dx: $X, %dw: $W, %db: $W = aten.native_layer_norm_backward.default(%g, %x, [768], %mean, %scale, %w, %b, [true, true, true]) backward
  return (%y) gradients (%dx, %dw, %db)
})",
      {{'X', "f32[rows, 768]{768, 1}"}, {'W', "f32[768]{1}"}, {'R', "f32[rows, 1]{1, 1}"}}, device);
}

inline std::string softmax_graph(std::string_view device) {
  return with_types(R"(symbol rows min 2 hint 4096
symbol columns min 2 hint 512
func @main(%x: $X) tangents(%g: $X) {
  %scaled: $X = aten.mul.Tensor(%x, 0.125)
  %y: $X = aten._softmax.default(%scaled, -1, false)
  %ds: $X = aten._softmax_backward_data.default(%g, %y, -1, dtype(bf16)) backward
  %dx: $X = aten.mul.Tensor(%ds, 0.125) backward
  return (%y) gradients (%dx)
})",
                    {{'X', "bf16[rows, columns]{columns, 1}"}}, device);
}

inline std::string cross_entropy_graph(std::string_view device) {
  return with_types(R"(symbol rows min 2 hint 4096
func @main(%x: $H, %labels: $L) tangents(%g: $S) {
  %logits: $H = my.head.default(%x)
  %wide: $X = aten._to_copy.default(%logits, dtype(f32), none, none, none, false, none)
  %log: $X = aten._log_softmax.default(%wide, 1, false)
  %loss: $S, %total: $S = aten.nll_loss_forward.default(%log, %labels, none, 1, -100)
  %dlog: $X = aten.nll_loss_backward.default(%g, %log, %labels, none, 1, -100, %total) backward
  %dwide: $X = aten._log_softmax_backward_data.default(%dlog, %log, 1, dtype(f32)) backward
  %d: $H = aten._to_copy.default(%dwide, dtype(bf16), none, none, none, false, none) backward
  return (%loss) gradients (%d, none)
})",
                    {{'H', "bf16[rows, 32000]{32000, 1}"},
                     {'X', "f32[rows, 32000]{32000, 1}"},
                     {'L', "i64[rows]{1}"},
                     {'S', "f32[]{}"}},
                    device);
}

/// A matmul, GELU and another matmul. `marks` go on all three.
inline std::string mlp_graph(std::string_view device, std::string_view marks = "") {
  return with_types(str(R"(symbol rows min 2 hint 4096
func @main(%x: $X, %up: $U, %down: $D) tangents(%g: $X) {
  %h: $H = aten.mm.default(%x, %up) )",
                        marks, R"(
  %a: $H = aten.gelu.default(%h, "none") )",
                        marks, R"(
  %y: $X = aten.mm.default(%a, %down) )",
                        marks, R"(
  %down.t: $d = aten.t.default(%down) backward
  %da: $H = aten.mm.default(%g, %down.t) backward
  %a.t: $h = aten.t.default(%a) backward
  %ddown: $D = aten.mm.default(%a.t, %g) backward
  %dh: $H = aten.gelu_backward.default(%da, %h, "none") backward
  %x.t: $x = aten.t.default(%x) backward
  %dup: $U = aten.mm.default(%x.t, %dh) backward
  return (%y) gradients (none, %dup, %ddown)
})"),
                    {{'X', "f32[rows, 64]{64, 1}"},
                     {'x', "f32[64, rows]{1, 64}"},
                     {'H', "f32[rows, 256]{256, 1}"},
                     {'h', "f32[256, rows]{1, 256}"},
                     {'U', "f32[64, 256]{256, 1}"},
                     {'D', "f32[256, 64]{64, 1}"},
                     {'d', "f32[64, 256]{1, 64}"}},
                    device);
}

/// A function that is called twice, forward and backward. The second output of the second call is
/// not used.
inline std::string calls_graph() {
  return with_types(R"(symbol s min 2 hint 8
symbol t min 2 hint 16
func @block(%x: $S) tangents(%g: $S, %h: $S) {
  %y: $S = aten.sin.default(%x) at "block.py:3"
  %z: $S = aten.exp.default(%x)
  %c: $S = aten.cos.default(%x) backward
  %gy: $S = aten.mul.Tensor(%g, %c) backward
  %gz: $S = aten.mul.Tensor(%h, %z) backward
  %d: $S = aten.add.Tensor(%gy, %gz, 1) backward
  return (%y, %z) gradients (%d)
}
func @main(%x: $T) tangents(%g: $T, %h: $T) {
  %a: $T, %b: $T, %first: object = call_forward("block", %x)
  %c: $T, %unused: $T, %second: object = call_forward("block", %a)
  %da: $T = call_backward("block", %second, %g, none) backward
  %dx: $T = call_backward("block", %first, %da, %h) backward
  return (%c, %b) gradients (%dx)
})",
                    {{'S', "f32[s, 4]{4, 1}"}, {'T', "f32[t, 4]{4, 1}"}});
}

/// Adds rows into a parameter, in place.
inline std::string table_update_graph(std::string_view device) {
  return with_types(R"(func @main(%table: $T, %ids: $I, %rows: $R) {
  %new: $T = aten.index_add.default(%table, 0, %ids, %rows, 1) at "model.py:7"
  %same: $T = aten.copy_.default(%table, %new, false) effect
  return ()
})",
                    {{'T', "f32[1000, 64]{64, 1}"}, {'I', "i64[8]{1}"}, {'R', "f32[8, 64]{64, 1}"}},
                    device);
}

} // namespace hotpass
