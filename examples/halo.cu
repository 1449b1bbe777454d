// Heat flows round a ring of ranks, each of which keeps a strip of the plate on its GPU. Rows along
// a strip's edge go to its neighbours as they lie, and MPI is given device pointers.
//
//   nvcc -ccbin mpicxx halo.cu -o halo
//   mpirun -np 4 --mca btl vrdma --mca btl_vrdma_report 1 ./halo
#include <cuda_runtime.h>
#include <mpi.h>

#include <cmath>
#include <cstdio>
#include <utility>
#include <vector>

constexpr int rows = 16;  // of a strip, which has a ghost row above and below
constexpr int columns = 8192;
constexpr int steps = 20;
constexpr int block = 256;

void check(cudaError_t result) {
    if (result != cudaSuccess) {
        std::fprintf(stderr, "halo: %s\n", cudaGetErrorString(result));
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

__global__ void relax(const double* before, double* after) {
    const int cell = columns + blockIdx.x * blockDim.x + threadIdx.x;
    after[cell] = (before[cell - columns] + 2 * before[cell] + before[cell + columns]) / 4;
}

int main(int argc, char** argv) {
    int rank = 0;
    int ranks = 0;
    int local_rank = 0;
    int gpus = 0;
    MPI_Comm node;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &local_rank);
    check(cudaGetDeviceCount(&gpus));
    check(cudaSetDevice(local_rank % gpus));

    // One wave round the ring. Each step scales it by a factor that we know.
    const double angle = 2 * M_PI / (rows * ranks);
    const auto wave = [&](int cell) { return std::sin(angle * (rank * rows + cell / columns)); };
    std::vector<double> strip((rows + 2) * columns);
    for (int cell = columns; cell < (rows + 1) * columns; ++cell) {
        strip[cell] = wave(cell);
    }
    const size_t bytes = strip.size() * sizeof(double);
    double* now = nullptr;
    double* next = nullptr;
    check(cudaMalloc(&now, bytes));
    check(cudaMalloc(&next, bytes));
    check(cudaMemcpy(now, strip.data(), bytes, cudaMemcpyHostToDevice));

    const int above = (rank + ranks - 1) % ranks;
    const int below = (rank + 1) % ranks;
    for (int step = 0; step < steps; ++step) {
        // No cudaDeviceSynchronize: vrdma waits for this thread's default stream, legacy or
        // per-thread.
        MPI_Request requests[4];
        MPI_Irecv(now, columns, MPI_DOUBLE, above, 0, MPI_COMM_WORLD, &requests[0]);
        MPI_Irecv(now + (rows + 1) * columns, columns, MPI_DOUBLE, below, 1, MPI_COMM_WORLD,
                  &requests[1]);
        MPI_Isend(now + rows * columns, columns, MPI_DOUBLE, below, 0, MPI_COMM_WORLD,
                  &requests[2]);
        MPI_Isend(now + columns, columns, MPI_DOUBLE, above, 1, MPI_COMM_WORLD, &requests[3]);
        MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
        relax<<<rows * columns / block, block>>>(now, next);
        check(cudaGetLastError());
        std::swap(now, next);
    }

    check(cudaMemcpy(strip.data(), now, bytes, cudaMemcpyDeviceToHost));
    const double scale = std::pow((1 + std::cos(angle)) / 2, steps);
    int wrong = 0;
    for (int cell = columns; cell < (rows + 1) * columns; ++cell) {
        wrong += std::abs(strip[cell] - scale * wave(cell)) < 1e-12 ? 0 : 1;
    }
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) {
        std::printf("halo: %d ranks %s the exact solution\n", ranks,
                    wrong == 0 ? "agree with" : "MISS");
    }
    check(cudaFree(now));
    check(cudaFree(next));
    MPI_Comm_free(&node);
    MPI_Finalize();
    return wrong == 0 ? 0 : 1;
}
