// Folders, IDX files and shards as data sets, and the loader over them.
#include "tests/data/support.h"

#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <set>

extern "C" {
#include "data/loader/order.h"
}

namespace data_test {
namespace {

TEST_F(Dataset, ClassesAndFilesAreInByteOrderWithoutTheHiddenOnes) {
    put_images({"cat/9", "cat/10", "cat/1/nested", "cat/._9", "Dog/a", "été/b", ".git/c",
                "__MACOSX/cat/d", "loose"});
    fs::create_directory_symlink(root + "cat", root + "cat/1/loop");
    fs::create_symlink(root + "loose", root + "Dog/link");
    ASSERT_EQ(mkfifo((root + "Dog/pipe").c_str(), 0600), 0);
    ASSERT_OK(read(root));
    EXPECT_EQ(summary(), "Dog/a=0 Dog/link=0 cat/10=1 cat/9=1 cat/1/nested=1 été/b=2");
    EXPECT_EQ(classes(), (Strings{"Dog", "cat", "été"}));
    EXPECT_STREQ(info().kind, "images");
    EXPECT_EQ(info().validation_samples, 0);
    EXPECT_EQ(info().extra_bytes, 0U);
}

TEST_F(Dataset, FindsItsParts) {
    const std::tuple<Strings, const char *, const char *> cases[] = {
        {{"train/a/1", "train/b/2", "test/b/3"}, "train/a/1=0 train/b/2=1", "test/b/3=1"},
        {{"train/a/1", "val/a/2", "test/a/3", "runs/4"}, "train/a/1=0", "val/a/2=0"},
        {{"Train/a/1"}, "Train/a/1=0", ""},
        {{"val/a/1"}, "", "val/a/1=0"},
        {{"train/1", "test/2"}, "train/1", "test/2"},
        {{"tractor/1", "train/2"}, "tractor/1=0 train/2=1", ""},
        {{"b", "a"}, "a b", ""},
    };
    for (const auto &[files, train, validation] : cases) {
        fs::remove_all(root);
        put_images(files);
        pass.part = SFIT_PART_TRAIN;
        ASSERT_OK(read(root));
        EXPECT_EQ(summary(), train);
        pass.part = SFIT_PART_VALIDATION;
        ASSERT_OK(read());
        EXPECT_EQ(summary(), validation);
    }
}

TEST_F(Dataset, RefusesFoldersThatItCannotUse) {
    const std::tuple<Strings, sfit_status, const char *> cases[] = {
        {{}, SFIT_INVALID, "No such file"},
        {{".hidden"}, SFIT_INVALID, "holds no samples"},
        {{"a/1", "b/1", "c/1", "d/1", "e/1"}, SFIT_INVALID, "the model has 4 outputs"},
        {{"train/a/1", "val/b/1"}, SFIT_INVALID, "the class \"b\" is not"},
        {{"train/a/1", "test/1"}, SFIT_INVALID, "only the training part has labels"},
        {{"\xE9t\xE9/1"}, SFIT_INVALID, "not named in UTF-8"},
        {{"raw/train-images-idx3-ubyte"}, SFIT_INVALID, "the folder that they are directly in"},
    };
    for (const auto &[files, status, text] : cases) {
        fs::remove_all(root);
        put_images(files);
        EXPECT_FAILS(open(root), status, text);
    }
    EXPECT_FAILS(open(put("notes", "text")), SFIT_INVALID, "neither an image nor");
    put("shards/README", "text");
    put_tensors("shards/a.safetensors", {column("x", {1})});
    EXPECT_FAILS(open(root + "shards"), SFIT_INVALID, "no tensor \"inputs\"");
    use_model("[2, 5, 5]");
    EXPECT_FAILS(open(fixture("images")), SFIT_INVALID, "shape [2, 5, 5]");
}

TEST_F(Dataset, NeedsNoLabelsToPredict) {
    put_images({"a/1", "b/1", "c/1", "d/1", "e/1", "loose"});
    put_tensors("model.safetensors", {column("weight", {1})});
    ASSERT_OK(read(root, true));
    EXPECT_EQ(summary(), "loose a/1 b/1 c/1 d/1 e/1");
    EXPECT_FALSE(info().labelled);
    ASSERT_OK(read(root + "a/1"));
    EXPECT_EQ(summary(), "a/1");
    sfit_sample_name name;
    EXPECT_FALSE(sfit_dataset_sample(dataset.get(), 1, &name));
}

TEST_F(Dataset, TooFewPopulationsAreNotBlamedOnTheLastLayer) {
    use_model("[1, 2, 2]", "direct", {R"(loss={"type":"ce_count_loss","num_classes":2})"});
    put_images({"i/a/1", "i/b/1", "i/c/1"});
    EXPECT_FAILS(open(root + "i"), SFIT_INVALID, "has 2 populations; raise loss.num_classes");
}

TEST_F(Dataset, FollowsTheClassesOfTheWeights) {
    put_images({"i/cat/1", "i/dog/2"});
    ASSERT_OK(open(root + "i"));
    ASSERT_OK(map_classes({"dog", "bird", "cat"}));
    EXPECT_FAILS(map_classes({"cat", "bird"}), SFIT_INVALID, "the class \"dog\" is not");
    EXPECT_FAILS(map_classes({"cat", "dog", "a", "b", "c"}), SFIT_INVALID, "4 outputs");
    ASSERT_OK(read());
    EXPECT_EQ(summary(), "i/cat/1=2 i/dog/2=0");
    EXPECT_EQ(classes(), (Strings{"dog", "bird", "cat"}));

    ASSERT_OK(open(put_tensors("s", {inputs({4, {2, 1, 2, 2}}), column("labels", {2, 0})})));
    EXPECT_FAILS(map_classes({"cat", "dog"}), SFIT_INVALID, "the class \"2\" is not");
    ASSERT_OK(map_classes({"a", "b", "c"}));
    ASSERT_OK(read());
    EXPECT_EQ(summary(), "s[0]=2 s[1]=0");
    ASSERT_OK(map_classes({"0", "1", "10", "2"}));
    ASSERT_OK(read());
    EXPECT_EQ(summary(), "s[0]=3 s[1]=0");
}

TEST_F(Dataset, ReadsIdxFilesGzippedOrNot) {
    put_gzipped("train-images-idx3-ubyte.gz", idx({2, 2, 2}, "\1\2\3\4\x33\x66\x99\xFF"));
    put("train-labels.idx1-ubyte", idx({2}, "\1\2"));
    put("t10k-images-idx3-ubyte", idx({1, 1, 1}, "\x33"));
    put_gzipped("t10k-labels-idx1-ubyte", idx({1}, "\3"));
    put("t10k-images-idx3-ubyte.gz", "the plain copy is preferred");
    ASSERT_OK(read(root));
    EXPECT_EQ(summary(), "train-images-idx3-ubyte.gz[0]=1 train-images-idx3-ubyte.gz[1]=2 "
                         "t10k-images-idx3-ubyte[0]=3");
    EXPECT_THAT(samples.at(1).values, ElementsAre(0.2F, 0.4F, 0.6F, 1));
    EXPECT_THAT(samples.at(2).values, ElementsAre(0.2F, 0.2F, 0.2F, 0.2F));
    EXPECT_EQ(info().train_samples, 2);
    EXPECT_EQ(classes(), (Strings{"0", "1", "2", "3"}));
}

TEST_F(Dataset, RefusesBrokenIdxFiles) {
    const std::string images = idx({2, 2, 2}, "abcdefgh");
    const std::string labels = idx({2}, "\1\2");
    const std::string packed = contents(put_gzipped("train-images-idx3-ubyte", images));
    EXPECT_FAILS(open(root), SFIT_INVALID, "no *-labels-idx1-ubyte");
    std::string flipped = packed;
    flipped[packed.size() - 6]++; // in the checksum
    const std::tuple<std::string, std::string, const char *> cases[] = {
        {packed.substr(0, packed.size() - 4), labels, "cut short"},
        {flipped, labels, "damaged"},
        {images.substr(0, 20), labels, "cut short"},
        {images + "i", labels, "longer than its header says"},
        {"<html>Not found</html>", labels, "not an IDX file"},
        {images, idx({1}, "\1"), "has 2 images, but"},
        {images, idx({2}, "\1\4"), "labels from 1 to 4, but the model has 4 outputs"},
    };
    for (const auto &[image_bytes, label_bytes, text] : cases) {
        put("train-images-idx3-ubyte", image_bytes);
        put("train-labels-idx1-ubyte", label_bytes);
        EXPECT_FAILS(open(root), SFIT_INVALID, text);
    }
    put("other-train-images-idx3-ubyte", images);
    EXPECT_FAILS(open(root), SFIT_INVALID, "a folder of its own");
}

TEST_F(Dataset, ReadsShardsOfSequencesAndScalesOnlyIntegers) {
    use_model(R"([1], "scale": 0.5)", "sequence");
    put_tensors("a.safetensors", {inputs({3, {2, 3, 1}}), column("labels", {1, 0})});
    put_tensors("b.safetensors", {inputs({3, {0, 3, 1}}), column("labels", {})});
    put_tensors("c", {column("labels", {2}),
                      column("lengths", {3}),
                      {"inputs", SFIT_DTYPE_U8, {3, {1, 3, 1}}, "\2\4\7"}});
    put("README", "not a shard");
    ASSERT_OK(read(root));
    EXPECT_EQ(summary(), "a.safetensors[0]=1 a.safetensors[1]=0 c[0]=2");
    EXPECT_THAT(samples.at(1).values, ElementsAre(3, 4, 5));
    EXPECT_THAT(samples.at(2).values, ElementsAre(1, 2, 3.5));
    put("d.safetensors", "");
    EXPECT_FAILS(open(root), SFIT_INVALID, "d.safetensors is not a safetensors file");
    put_tensors("d.safetensors", {inputs({3, {1, 3, 1}})});
    EXPECT_FAILS(open(root), SFIT_INVALID, "unlike the shards before it");
}

TEST_F(Dataset, RefusesArraysThatDoNotSuitTheModel) {
    use_model("[5]", "sequence");
    const Tensor good = inputs({3, {2, 3, 5}});
    const std::tuple<std::vector<Tensor>, sfit_status, const char *> cases[] = {
        {{column("x", {1})}, SFIT_INVALID, "no tensor \"inputs\""},
        {{inputs({2, {2, 5}})}, SFIT_INVALID, "shape [2, 5], but the model needs [2, 3, 5]"},
        {{inputs({3, {2, 4, 5}})}, SFIT_INVALID, "the data has 4 timesteps and the model 3"},
        {{good, column("labels", {1})}, SFIT_INVALID, "shape [1], but the model needs [2]"},
        {{good, column("labels", {-1, 1})}, SFIT_INVALID, "labels from -1 to 1"},
        {{good, {"labels", SFIT_DTYPE_F32, {1, {2}}, bytes_of<float>({0, 0.5})}},
         SFIT_INVALID,
         "not whole numbers"},
    };
    for (const auto &[tensors, status, text] : cases) {
        EXPECT_FAILS(open(put_tensors("data", tensors)), status, text);
    }
}

using Loader = Dataset;

TEST(Order, IsAPermutationOfAnyLength) {
    for (const int64_t count : {1, 2, 3, 255, 256, 257, 1025}) {
        const sfit_order order{10, count, true, static_cast<uint64_t>(count)};
        std::set<int64_t> seen;
        for (int64_t position = 0; position < count; position++) {
            seen.insert(sfit_order_at(&order, position));
        }
        EXPECT_EQ(static_cast<int64_t>(seen.size()), count);
        EXPECT_EQ(*seen.begin(), 10);
        EXPECT_EQ(*seen.rbegin(), 9 + count);
    }
}

TEST(Order, FavoursNoPairOfNeighbours) {
    const int64_t count = 40;
    const int draws = 16000;
    std::map<int64_t, double> seen;
    for (int epoch = 0; epoch < draws; epoch++) {
        const sfit_order order{0, count, true, sfit_random_key(0, SFIT_RANDOM_SHUFFLE, epoch)};
        seen[sfit_order_at(&order, 0) * count + sfit_order_at(&order, 1)]++;
    }
    const double pairs = count * (count - 1);
    double chi_squared = -draws;
    for (const auto &[pair, times] : seen) {
        chi_squared += times * times * pairs / draws;
    }
    EXPECT_NEAR(chi_squared, pairs - 1, 4 * std::sqrt(2 * pairs));
}

TEST_F(Loader, BatchesDependOnTheSeedAndEpochAlone) {
    fs::copy(fixture("images"), root + "a");
    fs::copy(fixture("images"), root + "b");
    put("a/empty", "");
    options.batch = 5;
    pass.shuffle = true;
    ASSERT_OK(read(root));
    const auto first = samples;
    const auto first_sizes = batch_sizes;
    for (const int32_t threads : {2, 3, 64}) {
        options.threads = threads;
        ASSERT_OK(read(root));
        EXPECT_TRUE(samples == first);
        EXPECT_EQ(batch_sizes, first_sizes);
    }
    pass.epoch = 1;
    ASSERT_OK(read());
    EXPECT_FALSE(samples == first);
    EXPECT_TRUE(std::is_permutation(first.begin(), first.end(), samples.begin(), samples.end()));
    pass.epoch = 0;
    options.seed = 1;
    ASSERT_OK(read(root));
    EXPECT_FALSE(samples == first);
}

TEST_F(Loader, CanBeLeftAndResumedInMidPass) {
    options.batch = 4;
    options.threads = 3;
    pass.shuffle = true;
    ASSERT_OK(read(fixture("images")));
    const std::vector<Sample> rest(samples.begin() + 4, samples.end());
    auto batch = SFIT_INIT(sfit_batch);
    auto loaded = SFIT_INIT(sfit_loaded);
    for (int attempt = 0; attempt < 30; attempt++) {
        ASSERT_OK(start());
        ASSERT_OK(sfit_loader_next(loader.get(), &batch, &loaded, &error));
        if (attempt % 2) {
            loader.reset();
        }
    }
    pass.position = loaded.position;
    ASSERT_OK(read());
    EXPECT_TRUE(samples == rest);
    pass.position = 1000;
    EXPECT_FAILS(start(), SFIT_INVALID, "outside a pass");
}

TEST_F(Loader, ASkippedFileShortensItsBatchAndIsReportedOnce) {
    put_images({"a/1", "b/4", "b/5", "b/6"});
    for (const char *name : {"a/0", "a/2", "a/3"}) {
        put(name, "");
    }
    options.batch = 2;
    ASSERT_OK(read(root));
    ASSERT_OK(read());
    EXPECT_EQ(summary(), "a/1=0 b/4=1 b/5=1 b/6=1");
    EXPECT_EQ(samples.at(0).values, samples.at(1).values);
    EXPECT_THAT(batch_sizes, ElementsAre(1, 2, 1));
    EXPECT_THAT(
        skips, ElementsAre("0: the file is empty", "2: the file is empty", "3: the file is empty"));
}

TEST_F(Loader, StopsOnlyPastTenFilesAndTheFraction) {
    for (int i = 0; i < 10; i++) {
        put("a/" + std::to_string(i), "");
        put_images({"b/" + std::to_string(i)});
    }
    options.limit_skipped = true;
    ASSERT_OK(read(root));
    put("b/0", "");
    options.max_skipped = 0.55;
    ASSERT_OK(read(root));
    options.max_skipped = 0.54;
    EXPECT_FAILS(read(root), SFIT_INVALID, "11 of the 20 training files");
}

TEST_F(Loader, AnIoErrorIsRetriedAndNeverSkipped) {
    put_images({"a/1", "a/2", "a/3"});
    options.batch = 1;
    ASSERT_OK(open(root));
    fs::rename(root + "a/2", root + "away");
    EXPECT_FAILS(read(), SFIT_IO, "a/2: No such file");
    EXPECT_EQ(summary(), "a/1=0");
    ASSERT_OK(start());
    usleep(20000);
    fs::rename(root + "away", root + "a/2");
    ASSERT_OK(finish());
    EXPECT_EQ(summary(), "a/1=0 a/2=0 a/3=0");
    EXPECT_THAT(skips, ElementsAre());
}

TEST_F(Loader, TakesTheMemoryThatItStates) {
    use_model("[3, 224, 224]");
    EXPECT_EQ(sfit_loader_bytes(model.get(), INT64_MAX, 0, 1), UINT64_MAX);
    const int64_t before = process_bytes("RssAnon:");
    if (before == 0 || is_sanitized()) {
        GTEST_SKIP() << "the resident size cannot be measured here";
    }
    options.batch = 32;
    options.threads = 2;
    ASSERT_OK(open(fixture("images")));
    ASSERT_OK(start());
    auto batch = SFIT_INIT(sfit_batch);
    auto loaded = SFIT_INIT(sfit_loaded);
    do {
        ASSERT_OK(sfit_loader_next(loader.get(), &batch, &loaded, &error));
    } while (batch.samples > 0);
    const auto stated = static_cast<int64_t>(sfit_loader_bytes(model.get(), 32, 0, 2));
    const int64_t taken = process_bytes("RssAnon:") - before;
    EXPECT_LE(taken, stated);
    EXPECT_GE(taken, stated * 95 / 100);
}

} // namespace
} // namespace data_test
