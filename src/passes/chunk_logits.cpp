// Logits that do not leave the graph are computed in chunks of rows, and never held whole.
//
// Where the head's gradients are proportional to one scalar, such as the loss's tangent, forward
// computes them from each chunk for a value of 1, and backward only scales them:
//
//     z = matmul(x, w)                      for c in chunks:
//     loss = mean(f(z))                       z = matmul(x[c], w)
//     # backward                              terms[c] = f(z)
//     d = g / n * f'(z)              =>       d = 1 / n * f'(z)
//     dx = matmul(d, w.T)                     u[c] = matmul(d, w.T)
//     dw = matmul(x.T, d)                     v += matmul(x[c].T, d)
//                                           loss = mean(terms)
//                                           dx, dw = g * u, g * v  # backward
//
// Otherwise each row has a factor of its own that only backward knows, as in DPO. Backward then
// computes each chunk again.

#include "passes/head_rows.h"
#include "passes/hoisting.h"
#include "passes/passes.h"

namespace hotpass {
namespace {

constexpr int64_t kLeastBytes = 16 << 20;
/// Logits are at least this many times as wide as the rows that they are computed from.
constexpr int64_t kLeastAspect = 4;
/// Each chunk reads and writes the weight's whole gradient, which must stay small beside the chunk.
/// So a chunk has this many rows for each of the inner size.
constexpr int64_t kRowsPerInner = 2;
/// Without that gradient, so many rows keep a GEMM from waiting for the weight.
constexpr int64_t kEnoughRows = 1024;
constexpr int64_t kMostChunks = 8;

int64_t inner_size(const Node& matmul) {
  return std::max<int64_t>(matmul.value(0)->type.sizes[1].hint(), 1);
}

bool could_be_logits(const Node& matmul) {
  return matmul.type().bytes_hint() >= kLeastBytes &&
         matmul.type().sizes[1].hint() >= kLeastAspect * inner_size(matmul);
}

int64_t count_chunks(const LossHead& head) {
  int64_t least_rows = 1;
  for (const Node* logits : head.logits)
    least_rows = std::max(least_rows, kRowsPerInner * inner_size(*logits));
  if (std::ranges::count(head.results, LossHead::Kind::inner_matmul, &LossHead::Result::kind) == 0)
    least_rows = std::min(least_rows, kEnoughRows);
  return std::min(head.rows().hint() / least_rows, kMostChunks);
}

class ChunkedHead {
public:
  ChunkedHead(Rewriter& out, const LossHead& head) : out_(out), head_(head) {
    // A checkpoint asks that nothing large be saved, and a weight's gradient is large.
    is_ahead_ = head.seed != nullptr && !head.logits[0]->marks.recompute;
    int64_t count = count_chunks(head);
    Expr length =
        round_up(ceil_div(head.rows(), count), head.logits[0]->type().device.is_cuda() ? 128 : 8);
    // A step with fewer rows leaves the last chunks empty, and does not make all of them small.
    length = max(length, length.hint());
    for (int64_t k = 0; k < count; ++k) {
      Expr start = min(k * length, head.rows());
      Expr rows =
          max((k + 1 == count ? head.rows() : min((k + 1) * length, head.rows())) - start, 0);
      if (rows == 0) break;
      chunks_.emplace_back(
          out, head, rows, [=](Tensor all) { return all.slice(0, start, rows); },
          is_ahead_ ? HeadRows::Mode::ahead : HeadRows::Mode::recomputed);
    }
  }

  void run(size_t sweep, std::span<Tensor> joined) {
    const auto& results = head_.results;
    if (is_ahead_ && sweep == 1) return scale(joined);
    std::vector<std::vector<Tensor>> pieces(results.size());
    for (HeadRows& chunk : chunks_) {
      for (size_t k = 0; k < results.size(); ++k) {
        if (!is_ahead_ && results[k].sweep != sweep) continue;
        pieces[k].push_back(chunk.piece(results[k], joined[k]));
        if (results[k].sums_rows()) joined[k] = pieces[k].back();
      }
    }
    for (size_t k = 0; k < results.size(); ++k) {
      if (pieces[k].empty() || results[k].sums_rows()) continue;
      out_.continue_from(*results[k].node);
      // The lengths add up to the rows, but the simplifier sees that only if it knows their sign.
      joined[k] = concatenate(pieces[k], 0).slice(0, 0, head_.rows());
      if (results[k].kind != LossHead::Kind::row_matmul) joined[k] = joined[k].stored();
    }
  }

private:
  void scale(std::span<Tensor> joined) {
    Tensor seed(out_, hoist(out_, head_.seed));
    for (size_t k = 0; k < joined.size(); ++k) {
      if (head_.results[k].sweep == 0) continue;
      out_.continue_from(*head_.results[k].node);
      Tensor unscaled = joined[k].widen();
      joined[k] = unscaled * seed.reshape({}).to(unscaled.dtype());
    }
  }

  Rewriter& out_;
  const LossHead& head_;
  bool is_ahead_;
  std::vector<HeadRows> chunks_;
};

} // namespace

Graph chunk_logits(const Graph& graph) {
  std::vector<LossHead> heads = find_loss_heads(graph, could_be_logits);
  std::erase_if(heads, [](const LossHead& head) { return count_chunks(head) < 2; });
  std::unordered_map<size_t, ChunkedHead> chunked;
  HeadRewriter rewriter(
      graph, heads, [&](Rewriter& out, size_t number, size_t sweep, std::span<Tensor> joined) {
        chunked.try_emplace(number, out, heads[number]).first->second.run(sweep, joined);
      });
  return rewrite(graph, [&](Rewriter& out, const Node& node) { return rewriter.visit(out, node); });
}

} // namespace hotpass
