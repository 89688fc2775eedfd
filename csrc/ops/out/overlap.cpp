#include "ops/out/overlap.h"

#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <numeric>

namespace gpuops {
namespace {

using Step = Footprint::Step;
using Steps = std::vector<Step>;

// A few milliseconds of search. Slices and permutations of one buffer need a few trials a
// dimension.
constexpr int64_t kMaxTrials = 1 << 20;

int64_t reach_of(c10::ArrayRef<Step> steps) {
  int64_t reach = 0;
  for (const Step& step : steps) reach += step.stride * step.most;
  return reach;
}

void sort_by_stride(Steps& steps) {
  std::sort(steps.begin(), steps.end(), [](Step a, Step b) { return a.stride < b.stride; });
}

// Tries each useful count of the longest step, which is the last.
bool search_sum(c10::ArrayRef<Step> steps, int64_t low, int64_t high, int64_t& trials) {
  if (high < 0 || low > reach_of(steps)) return false;
  if (low <= 0) return true;
  int64_t divisor = 0;
  for (const Step& step : steps) divisor = std::gcd(divisor, step.stride);
  if (high / divisor * divisor < low) return false;

  const Step longest = steps.back();
  const auto rest = steps.slice(0, steps.size() - 1);
  const int64_t least = low - reach_of(rest);
  for (int64_t count = std::min(longest.most, high / longest.stride);
       count >= 0 && count * longest.stride >= least; --count) {
    const int64_t taken = count * longest.stride;
    if (++trials > kMaxTrials || search_sum(rest, low - taken, high - taken, trials)) return true;
  }
  return false;
}

// Whether some counts of the steps add up to a distance in [low, high].
bool can_sum_to(Steps steps, int64_t low, int64_t high) {
  sort_by_stride(steps);
  Steps merged;
  for (const Step& step : steps) {
    if (step.stride == 0) continue;
    Step* shorter = merged.empty() ? nullptr : &merged.back();
    // A step that the shorter one can fill without a gap only extends it.
    if (shorter && step.stride % shorter->stride == 0 &&
        step.stride / shorter->stride <= shorter->most + 1) {
      shorter->most += step.stride / shorter->stride * step.most;
    } else {
      merged.push_back(step);
    }
  }
  int64_t trials = 0;
  return search_sum(merged, low, high, trials);
}

// Whether the views keep to separate lanes of rows that are `period` bytes long.
bool keep_to_lanes(c10::ArrayRef<const Footprint*> views, int64_t period) {
  std::vector<std::pair<int64_t, int64_t>> lanes;
  for (const Footprint* view : views) {
    const int64_t start = (view->start - views[0]->start) % period;
    int64_t end = start + view->element_bytes;
    for (const Step& step : view->steps) end += step.stride % period * step.most;
    if (end > period) return false;
    lanes.emplace_back(start, end);
  }
  std::sort(lanes.begin(), lanes.end());
  return std::adjacent_find(lanes.begin(), lanes.end(),
                            [](auto a, auto b) { return a.second > b.first; }) == lanes.end();
}

// For views in the order of their starts.
std::optional<std::pair<const Footprint*, const Footprint*>> find_overlap_among(
    c10::ArrayRef<const Footprint*> views) {
  if (views.size() == 1) return std::nullopt;
  // Spares the columns of one buffer a comparison of every pair.
  for (const Step& step : views[0]->steps) {
    if (step.stride > 0 && keep_to_lanes(views, step.stride)) return std::nullopt;
  }
  for (size_t i = 0; i < views.size(); ++i) {
    const int64_t end = views[i]->end();
    for (size_t j = i + 1; j < views.size() && views[j]->start < end; ++j) {
      if (overlap(*views[i], *views[j])) return std::pair(views[i], views[j]);
    }
  }
  return std::nullopt;
}

}  // namespace

int64_t Footprint::end() const { return start + reach_of(steps) + element_bytes; }

// Two elements coincide if, where they first differ, going forward can be undone by shorter steps.
bool overlaps_itself(const Footprint& view) {
  Steps steps(view.steps.begin(), view.steps.end()), either_way;
  sort_by_stride(steps);
  for (const Step& step : steps) {
    const int64_t distance = reach_of(either_way) / 2 - step.stride;
    either_way.push_back({step.stride, step.most - 1});
    if (distance >= 0 && can_sum_to(either_way, distance, distance)) return true;
    either_way.back().most = 2 * step.most;
  }
  return false;
}

// Walks forward from the first element of a, and backward from the last of b, until the two meet.
bool overlap(const Footprint& a, const Footprint& b) {
  if (a.end() <= b.start || b.end() <= a.start) return false;
  Steps steps(a.steps.begin(), a.steps.end());
  steps.insert(steps.end(), b.steps.begin(), b.steps.end());
  const int64_t farthest = b.end() - 1 - a.start;
  return can_sum_to(std::move(steps), farthest - (a.element_bytes - 1) - (b.element_bytes - 1),
                    farthest);
}

std::optional<std::pair<size_t, size_t>> find_overlap(const std::vector<Footprint>& views) {
  std::vector<const Footprint*> sorted;
  for (const Footprint& view : views) sorted.push_back(&view);
  std::sort(sorted.begin(), sorted.end(), [](auto* a, auto* b) { return a->start < b->start; });
  for (size_t first = 0, last = 0; first < sorted.size(); first = last) {
    int64_t end = sorted[first]->end();
    for (++last; last < sorted.size() && sorted[last]->start < end; ++last) {
      end = std::max(end, sorted[last]->end());
    }
    if (const auto found = find_overlap_among({&sorted[first], last - first})) {
      const auto [low, high] = std::minmax(found->first, found->second);
      return std::pair<size_t, size_t>(low - views.data(), high - views.data());
    }
  }
  return std::nullopt;
}

}  // namespace gpuops
