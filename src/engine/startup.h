#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "engine/drafter.h"
#include "engine/forecast.h"
#include "engine/model_traits.h"
#include "engine/vision_scheduler.h"
#include "engine/workers.h"
#include "model/model.h"

namespace lanner {

struct OpenWorkers {
  std::unique_ptr<Workers> workers;
  std::vector<DeviceInfo> devices;  // by rank, with nothing loaded

  // "NVIDIA H100 80GB HBM3", or "2 ranks on NVIDIA H100 80GB HBM3".
  std::string describe() const;
};

// Workers with the model loaded, and the plan that it was loaded by.
struct LoadedWorkers : OpenWorkers {
  MemoryPlan plan;
  int64_t device_bytes = 0;  // how much less is free than before the load, on the fullest device
  int vocab_size = 0;
  Tower tower;
  PixelExchange pixels;
  std::unique_ptr<Drafter> drafter;
  Speculation speculation;
  ModelTraits traits;
};

struct WorkerModel {
  Json config;
  DType dtype = DType::kBFloat16;
  const Model& model;
  std::filesystem::path folder;
  const DraftModel* draft = nullptr;
  std::optional<Pooling> pooling;
  AdapterRoom adapter_room;
};

// Where the worker for "cpu" or "cuda" is, if it was built.
std::filesystem::path worker_program(std::string_view device);

// Chooses the kind of device, starts a worker for each rank, and checks their collectives.
OpenWorkers open_workers(DType dtype, const EngineConfig& config);

// Plans their memory, and only then has them read the weights. `given` is for all replicas.
LoadedWorkers load_workers(OpenWorkers open, WorkerModel model, const EngineConfig& given, int replica);

// Both of those.
LoadedWorkers start_workers(const WorkerModel& model, const EngineConfig& config);

}  // namespace lanner
