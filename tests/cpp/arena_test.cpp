#include "program/arena.h"

#include <random>

#include "graphs.h"
#include "program/compilation.h"
#include "program/phases.h"

namespace hotpass {
namespace {

constexpr int64_t kMebibyte = 1 << 20;
constexpr Device kGpu{0};

struct Problem {
  std::vector<Demand> demands;
  ArenaRules rules;
};

Problem random_problem(unsigned seed) {
  std::mt19937 random(seed);
  auto below = [&](size_t limit) { return static_cast<size_t>(random() % limit); };
  Problem problem;
  ArenaRules& rules = problem.rules;
  rules.begin = below(2) * below(40);
  rules.end = rules.begin + 1 + below(200);
  rules.page_bytes = std::array<int64_t, 3>{0, 64 << 10, 20 * kMebibyte}[below(3)];
  rules.has_long_segments = below(4) > 0;
  rules.reserves = below(2) > 0;
  for (size_t now = rules.begin; now < rules.end; ++now) {
    if (below(40) == 0) rules.cuts.push_back(now);
  }
  std::vector<int64_t> sizes(1 + below(12)); // Layers repeat theirs.
  for (int64_t& bytes : sizes) bytes = static_cast<int64_t>(below(size_t{2} << below(30)));
  for (size_t count = below(400); count > 0; --count) {
    Demand demand{static_cast<Demand::Kind>(below(2) * below(4)), below(10) > 0 ? kGpu : Device{},
                  sizes[below(sizes.size())], rules.begin + below(rules.end - rules.begin)};
    if (demand.kind != Demand::kept && below(8) > 0)
      demand.end = demand.begin + 1 + below(size_t{2} << below(8));
    problem.demands.push_back(demand);
  }
  return problem;
}

/// When each demand gets its memory.
std::vector<size_t> allocation_times(const Problem& problem, const ArenaPlan& plan) {
  std::vector<size_t> times(problem.demands.size(), Demand::kNever);
  for (const ArenaPlan::Segment& segment : plan.segments) {
    for (const ArenaPlan::Placement& placement : plan.placements_of(segment))
      EXPECT_EQ(std::exchange(times[placement.demand], segment.begin), Demand::kNever);
  }
  return times;
}

template <class Check> void for_random_problems(const Check& check) {
  for (unsigned seed = 0; seed < 300 && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(str("seed ", seed));
    Problem problem = random_problem(seed);
    check(problem, plan_arena(problem.demands, problem.rules));
  }
}

TEST(Arena, SegmentsCoverTheActionsAndStartAtEachCut) {
  for_random_problems([](const Problem& problem, const ArenaPlan& plan) {
    size_t next = problem.rules.begin;
    for (const ArenaPlan::Segment& segment : plan.segments) {
      EXPECT_EQ(segment.begin, std::exchange(next, segment.end));
      EXPECT_LT(segment.begin, segment.end);
      EXPECT_TRUE(problem.rules.has_long_segments || segment.end == segment.begin + 1);
      for (size_t cut : problem.rules.cuts) EXPECT_FALSE(segment.begin < cut && cut < segment.end);
    }
    EXPECT_EQ(next, problem.rules.end);
  });
}

TEST(Arena, EachBufferHasRoomInTime) {
  for_random_problems([](const Problem& problem, const ArenaPlan& plan) {
    std::vector<size_t> times = allocation_times(problem, plan);
    for (size_t k = 0; k < times.size(); ++k)
      EXPECT_EQ(times[k] <= problem.demands[k].begin, problem.demands[k].kind != Demand::given);
    for (auto [index, page, offset] : plan.placements) {
      const Demand& demand = problem.demands[index];
      ASSERT_EQ(page < 0, demand.kind == Demand::tensor);
      if (page < 0) continue;
      EXPECT_EQ(plan.pages[page].device, demand.device);
      EXPECT_EQ(offset % 256, 0);
      EXPECT_LE(offset + std::max<int64_t>(demand.bytes, 1), plan.pages[page].bytes);
    }
  });
}

TEST(Arena, BuffersThatLiveTogetherLieApart) {
  for_random_problems([](const Problem& problem, const ArenaPlan& plan) {
    for (const ArenaPlan::Placement& a : plan.placements) {
      for (const ArenaPlan::Placement& b : plan.placements) {
        if (a.page < 0 || a.page != b.page || a.demand >= b.demand) continue;
        const Demand &x = problem.demands[a.demand], &y = problem.demands[b.demand];
        ASSERT_TRUE(x.end <= y.begin || y.end <= x.begin || a.offset + x.bytes <= b.offset ||
                    b.offset + y.bytes <= a.offset);
      }
    }
  });
}

/// Follows a run. The unused parts of pages that are in use at a segment's end are not counted.
TEST(Arena, NoSegmentHoldsMuchMoreThanThePeak) {
  for_random_problems([](const Problem& problem, const ArenaPlan& plan) {
    const std::vector<Demand>& demands = problem.demands;
    auto bytes_of = [&](size_t k) { return std::max<int64_t>(demands[k].bytes, 1); };
    int64_t peak = 0;
    for (size_t now = problem.rules.begin; now < problem.rules.end; ++now) {
      int64_t needed = 0;
      for (size_t k = 0; k < demands.size(); ++k)
        needed += demands[k].begin <= now && now < demands[k].end ? bytes_of(k) : 0;
      peak = std::max(peak, needed);
    }
    std::vector<size_t> times = allocation_times(problem, plan);
    std::vector<int> pages(demands.size(), -1);
    for (auto [index, page, offset] : plan.placements) pages[index] = page;
    for (const ArenaPlan::Segment& segment : plan.segments) {
      int64_t held = 0;
      std::map<int, int64_t> in_use;
      for (size_t k = 0; k < demands.size(); ++k) {
        if (std::min(times[k], demands[k].begin) >= segment.end || demands[k].end <= segment.begin)
          continue;
        if (pages[k] < 0) held += bytes_of(k);
        if (pages[k] >= 0) in_use[pages[k]] += demands[k].end >= segment.end ? bytes_of(k) : 0;
      }
      // A shared page is as large as its fullest moment, which may still be to come.
      int64_t growth = 0;
      for (auto [page, bytes] : in_use) {
        held += bytes > 0 ? bytes : plan.pages[page].bytes;
        if (bytes == 0 && plan.pages[page].bytes <= problem.rules.page_bytes)
          growth += plan.pages[page].bytes;
      }
      int64_t excess = problem.rules.has_long_segments ? allowed_excess(peak) : 0;
      EXPECT_LE(held - growth, peak + excess);
    }
  });
}

/// Each layer frees what it saved and makes a gradient, with one temporary.
Problem backward_of(size_t layers, int64_t saved, int64_t gradient) {
  Problem problem{.rules = {.end = 2 * layers, .page_bytes = 20 * kMebibyte}};
  for (size_t k = 0; k < 2 * layers; k += 2) {
    problem.demands.push_back({Demand::given, kGpu, saved, 0, k + 2});
    problem.demands.push_back({Demand::temporary, kGpu, kMebibyte, k, k + 2});
    problem.demands.push_back({Demand::tensor, kGpu, gradient, k + 1});
  }
  return problem;
}

TEST(Arena, BackwardIsAFewSegmentsWhicheverEndItsPeakIsAt) {
  for (auto [saved, gradient] : {std::pair(30, 5), std::pair(5, 30)}) {
    Problem problem = backward_of(300, saved * kMebibyte, gradient * kMebibyte);
    ArenaPlan plan = plan_arena(problem.demands, problem.rules);
    EXPECT_LE(plan.segments.size(), 16U);
    EXPECT_EQ(plan.pages.size(), 1U);
  }
}

TEST(Arena, LongerBatchesTakeMorePagesAndNotLargerOnes) {
  for (int64_t tokens : {100, 377, 2000}) {
    Problem problem{.rules = {.end = 200, .page_bytes = 20 * kMebibyte}};
    int64_t needed = 0, held = 0;
    for (size_t k = 0; k < 200; ++k) {
      problem.demands.push_back({Demand::kept, kGpu, tokens * (k % 4 == 0 ? 4864 : 896), k});
      needed += problem.demands.back().bytes;
    }
    for (ArenaPlan::Page page : plan_arena(problem.demands, problem.rules).pages) {
      EXPECT_LE(page.bytes, problem.rules.page_bytes);
      held += page.bytes;
    }
    EXPECT_LE(held, needed + needed / 100);
  }
}

TEST(Arena, SavedValuesLeaveBlocksThatLargeGradientsFit) {
  auto largest_page = [](int64_t saved, const std::vector<int64_t>& gradients) {
    Problem problem{.rules = {.end = 100, .page_bytes = 4 * kMebibyte, .gradients = gradients}};
    for (size_t k = 0; k < 100; ++k)
      problem.demands.push_back({Demand::kept, kGpu, saved * kMebibyte, k});
    const ArenaPlan plan = plan_arena(problem.demands, problem.rules);
    return std::ranges::max(plan.pages, {}, &ArenaPlan::Page::bytes).bytes / kMebibyte;
  };
  const std::vector<int64_t> many(10, 60 * kMebibyte);
  EXPECT_EQ(largest_page(20, many), 60);
  EXPECT_EQ(largest_page(70, many), 70);
  EXPECT_EQ(largest_page(20, {60 * kMebibyte}), 20);
  EXPECT_EQ(largest_page(20, {1000 * kMebibyte}), 20);
}

TEST(Arena, HugeResultsComeFirstUnlessThatRaisesThePeak) {
  auto time_of_logits = [](int64_t temporary, Device device) {
    Problem problem{{{Demand::tensor, device, 512 * kMebibyte, 99},
                     {Demand::temporary, device, temporary * kMebibyte, 50, 51},
                     {Demand::kept, device, 100 * kMebibyte, 60}},
                    {.end = 100, .reserves = true}};
    return allocation_times(problem, plan_arena(problem.demands, problem.rules))[0];
  };
  EXPECT_EQ(time_of_logits(100, kGpu), 0U);
  EXPECT_GT(time_of_logits(101, kGpu), 50U);
  EXPECT_GT(time_of_logits(100, Device{}), 50U);
}

TEST(Phases, SetApartWhatIsSizedByData) {
  std::string text = R"(symbol n min 2 hint 64
    symbol count min 2 hint 8
    func @main(%x0: $X, %w: $W, %known: i64[]{}@cpu, %mask: bool[n]{1}@cuda:0) {
      %number: int(unused) = aten._local_scalar_dense.default(%known)
      %rows: $R = test.pick.default(%x0, %mask)
      %head: $R = aten.mm.default(%rows, %w)
  )";
  for (int k = 0; k < 40; ++k) text += str("%x", k + 1, ": $X = aten.mm.default(%x", k, ", %w)\n");
  text = with_types(
      str("symbol unused hint 1\n", text, "return (%number, %head, %x40) }"),
      {{'X', "bf16[n, 64]{64, 1}"}, {'R', "bf16[count, 64]{64, 1}"}, {'W', "bf16[64, 64]{64, 1}"}},
      "cuda:0");
  Program program = Compilation(text, test_options()).forward();
  std::vector<Phase> phases = find_phases(program);
  ASSERT_EQ(phases.size(), 3U) << program.listing;
  EXPECT_EQ(phases[0].end, 2U);
  EXPECT_EQ(phases[1].end, 3U);
  EXPECT_EQ(phases[2].sizes.size(), 1U);
}

} // namespace
} // namespace hotpass
