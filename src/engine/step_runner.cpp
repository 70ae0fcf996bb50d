#include "engine/step_runner.h"

#include <algorithm>

#include "base/error.h"
#include "base/system.h"

namespace lanner {
namespace {

// Each rank samples for itself. Once two differ, all that follows is wrong.
StepResult agreed_result(const Workers::Replies& replies) {
  auto result = wire::decode<StepResult>(replies.front());
  for (size_t rank = 1; rank < replies.size(); ++rank) {
    if (!std::ranges::equal(wire::decode<StepResult>(replies[rank]).tokens, result.tokens, {},
                            &TokenValue::token, &TokenValue::token)) {
      fail(ErrorKind::kInternal,
           "rank {} sampled other tokens than rank 0, so their devices or the link between them gave wrong "
           "values",
           rank);
    }
  }
  return result;
}

}  // namespace

void StepRunner::launch() {
  while (scheduler_.steps_in_flight() < kMaxStepsInFlight) {
    const std::optional<StepPlan> plan = scheduler_.schedule();
    if (!plan) break;
    uint8_t* pixels = loaded_.pixels.next();
    for (const auto& piece : scheduler_.take_pixels()) pixels = std::ranges::copy(piece->rgb, pixels).out;
    loaded_.workers->send(MessageType::kStep, *plan);
    in_flight_.push_back({static_cast<int>(plan->tokens.size()), static_cast<int>(plan->sequences.size()),
                          !plan->vision.empty(), plan->needs_masks()});
    send_masks();
  }
}

// They are made while the step's forward pass runs.
void StepRunner::send_masks() {
  if (in_flight_.empty() || !std::exchange(in_flight_.front().awaits_masks, false)) return;
  // A mask takes tens of microseconds or more, so one thread would hold up a GPU's large batch. A CPU's cores
  // are all taken.
  constexpr int kMostThreads = 8;
  if (!mask_threads_) {
    mask_threads_.emplace(loaded_.devices.front().is_gpu ? std::clamp(usable_cpus() / 2, 1, kMostThreads)
                                                         : 1);
  }
  loaded_.workers->send(MessageType::kMasks, scheduler_.make_masks(loaded_.vocab_size, *mask_threads_));
}

std::optional<std::vector<Event>> StepRunner::receive(int wake_fd) {
  const std::optional<Workers::Replies> replies = loaded_.workers->receive(wake_fd);
  if (!replies) return std::nullopt;
  std::vector<Event> events = scheduler_.commit(agreed_result(*replies));
  ++steps_done_;
  in_flight_.pop_front();
  send_masks();
  return events;
}

std::string StepRunner::describe_moment() const {
  const int lead = loaded_.workers->lead_of_failed_rank();
  const int64_t step = steps_done_ + lead + 1;
  if (lead >= std::ssize(in_flight_)) return fmt::format("while idle, before step {}", step);
  const auto [tokens, sequences, has_images, awaits_masks] = in_flight_[lead];
  if (tokens == 0) return fmt::format("in step {} (images)", step);
  const std::string text = tokens > sequences
                               ? fmt::format("prefill of {} tokens", tokens)
                               : fmt::format("decode of {} sequence{}", sequences, sequences == 1 ? "" : "s");
  return fmt::format("in step {} ({}{})", step, has_images ? "images and " : "", text);
}

}  // namespace lanner
