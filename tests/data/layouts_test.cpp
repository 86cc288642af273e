// Telling what a folder holds, saying so, and the reading that release 0.1.0 had.
#include "tests/data/support.h"

namespace data_test {
namespace {

using testing::AllOf;

class Layouts : public Dataset {
  public:
    void start_afresh(const Strings &images) {
        fs::remove_all(root);
        put_images(images);
    }

    void put_shards(const Strings &names) {
        fs::remove_all(root);
        for (const std::string &name : names) {
            put_tensors(name + ".safetensors",
                        {inputs({4, {2, 1, 2, 2}}), column("labels", {0, 1})});
        }
    }

    std::string fingerprint() {
        sfit_fingerprint result{};
        EXPECT_EQ(sfit_dataset_fingerprint(dataset.get(), &result, &error), SFIT_OK);
        return result.text;
    }
};

TEST_F(Layouts, PartsAreFoundByTheWordsOfTheirFolders) {
    const std::pair<Strings, const char *> cases[] = {
        {{"training_set/a/1", "training_set/b/1", "test_set/a/2"},
         "2 for training (training_set) and 1 for validation (test_set); 2 classes: a, b"},
        {{"seg_train/a/1", "seg_test/a/2", "seg_pred/3"},
         "(seg_test); 1 class: a; not read: seg_pred"},
        {{"TrainData/a/1", "testset/a/2", "Val 2017/a/3"},
         "(Val 2017); 1 class: a; not read: testset"},
        {{"Training Images/a/1", "notes/2"}, "1 for training (Training Images) and 0 for"},
        {{"bullet_train/1", "test_tube/2"}, "2 classes: bullet_train, test_tube"},
        {{"test1/1", "test2/2"}, "2 classes: test1, test2"},
        {{"contest/a/1", "trainer/a/2"}, "2 classes: contest, trainer"},
    };
    for (const auto &[files, text] : cases) {
        start_afresh(files);
        ASSERT_OK(read(root));
        EXPECT_THAT(understood(), HasSubstr(text));
    }
    use_model("[1, 2, 2]", "direct", {"layers.1.out_features=7"});
    start_afresh({"a/1", "b/1", "c/1", "d/1", "e/1", "test/1", "train/1"});
    ASSERT_OK(read(root));
    EXPECT_EQ(understood(), "images in class folders: 7 samples, none set apart for validation; 7 "
                            "classes: a, b, c, d, e, ...");
}

TEST_F(Layouts, PartsAreFoundByTheWordsOfTheirShards) {
    const std::pair<Strings, const char *> cases[] = {
        {{"train", "test"}, "2 for training (train.safetensors) and 2 for validation (test."},
        {{"train-0-of-2", "train-1-of-2", "validation-0-of-1", "test-0-of-1"},
         "4 for training (train-0-of-2.safetensors, ...) and 2 for validation (validation-"},
        {{"test-0", "test-1"}, "4 samples, none set apart"},
        {{"train", "latest"}, "4 samples, none set apart"},
    };
    for (const auto &[names, text] : cases) {
        put_shards(names);
        ASSERT_OK(read(root));
        EXPECT_THAT(understood(), HasSubstr(text));
    }
    put_shards({"train", "holdout"});
    ASSERT_OK(open(root));
    EXPECT_THAT(warnings(),
                ElementsAre(HasSubstr("holdout.safetensors is in one part with train")));
    put_shards({"train_test_split_train", "train_test_split_test"});
    ASSERT_OK(open(root));
    EXPECT_THAT(warnings(), ElementsAre(HasSubstr("is named for two parts")));
    put_shards({"data", "data_test"});
    EXPECT_FAILS(open(root), SFIT_INVALID,
                 "data_test.safetensors could be held out, or be trained");

    fs::remove_all(root);
    use_model("[1]", "direct", {"layers.1.out_features=1", mse_of_input});
    put("train.npy", npy("(3, 1)", "abc"));
    put("test.npy", npy("(2, 1)", "de"));
    ASSERT_OK(open(root));
    EXPECT_EQ(info().validation_samples, 2);
    put("more.npy", npy("(2, 1)", "fg"));
    ASSERT_OK(open(root));
    EXPECT_THAT(warnings(), ElementsAre(HasSubstr("test.npy is not held out")));
}

TEST_F(Layouts, ThatCouldMeanTwoThingsAreRefusedWithBoth) {
    const std::pair<Strings, std::string> cases[] = {
        {{"Pets/cat/1", "Pets/dog/2"}, "give " + root + "Pets;"},
        {{"train/train/cat/1", "train/train/dog/2"}, "give " + root + "train/train;"},
        {{"train/cat.1.jpg", "test1/1.jpg"},
         R"("train" and "test1" look like a training and a test)"},
        {{"train_images/1", "test_images/1", "extra/1"}, "labels in their names or in a table"},
        {{"train1/a/1", "train2/a/1"}, R"("train1" and "train2" could be classes, or either)"},
        {{"cat/train/1", "cat/test/1", "dog/train/1"}, "arrange it as train/<class>"},
        {{"images/1", "masks/1"}, "or inputs and their answers"},
    };
    for (const auto &[files, text] : cases) {
        start_afresh(files);
        EXPECT_FAILS(read(root), SFIT_INVALID, text);
        EXPECT_THAT(error.message, HasSubstr("could mean two things"));
    }
}

TEST_F(Layouts, AFolderOfAnnotationsIsNoSecondClass) {
    put_images({"images/pie/1.jpg", "images/soup/2.jpg"}); // as Food-101 is shipped
    put("meta/classes.txt", "pie soup");
    EXPECT_FAILS(read(root), SFIT_INVALID, "give " + root + "images;");
    start_afresh({"images/1.jpg", "images/2.jpg"});
    put("meta/classes.txt", "pie soup");
    ASSERT_OK(read(root));
    EXPECT_THAT(warnings(), ElementsAre(HasSubstr("only the class \"images\" has samples")));
}

TEST_F(Layouts, SetsInNpzFilesAreReadBesideARunButNotBesideClasses) {
    use_model("[1, 4, 5]");
    put("train.npz", contents(fixture("sets/plain.npz")));
    put("run/metrics.jsonl", "{}");
    ASSERT_OK(open(root));
    EXPECT_STREQ(info().kind, "npz");
    put_images({"a/1", "b/1"});
    ASSERT_OK(open(root));
    EXPECT_STREQ(info().kind, "images");
}

TEST_F(Layouts, WeightsThatKnowALoneClassSettleIt) {
    put_images({"dog/monday/1", "dog/tuesday/2"});
    ASSERT_OK(open(root));
    EXPECT_FAILS(map_classes({"monday", "tuesday"}), SFIT_INVALID, "could mean two things");
    ASSERT_OK(map_classes({"cat", "dog"}));
    ASSERT_OK(read());
    EXPECT_EQ(summary(), "dog/monday/1=1 dog/tuesday/2=1");
    EXPECT_THAT(warnings(), ElementsAre());
}

TEST_F(Layouts, ThatMayNotBeMeantSoAreWarnedOf) {
    const std::pair<Strings, const char *> cases[] = {
        {{"all/1", "all/2"}, "only one class, \"all\""},
        {{"train/a/1", "train/b/1", "test_set/a/1"}, "test_set is not read"},
        {{"A/cat/1", "A/dog/1", "B/cat/1", "B/dog/1"}, "every class has the same folders"},
    };
    for (const auto &[files, text] : cases) {
        start_afresh(files);
        ASSERT_OK(read(root));
        EXPECT_THAT(warnings(), ElementsAre(HasSubstr(text)));
    }
}

TEST_F(Layouts, AnnotationsAreNoSamplesButAStrayFileIsReported) {
    put_images({"a/1.jpg", "a/10.jpg", "b/2.png"});
    put("a/Thumbs.db", "stray");
    put("b/notes.txt", "stray");
    ASSERT_OK(read(root));
    EXPECT_EQ(skips.size(), 2U);
    for (const char *name : {"a/1.XML", "a/10.jpg.json", "b/2.npy", "b/boxes/2.txt"}) {
        put(name, "annotation");
    }
    skips.clear();
    ASSERT_OK(read(root));
    EXPECT_EQ(summary(), "a/1.jpg=0 a/10.jpg=0 b/2.png=1");
    EXPECT_THAT(skips, ElementsAre(HasSubstr("Thumbs.db")));
    EXPECT_THAT(understood(), HasSubstr("left out as annotations: 5"));

    start_afresh({"b/1.jpg"});
    for (int i = 0; i < 11; i++) {
        put("a/labels/" + std::to_string(i) + ".txt", "0 0.5 0.5");
    }
    put_images({"a/1.jpg"});
    ASSERT_OK(read(root));
    EXPECT_EQ(summary(), "a/1.jpg=0 b/1.jpg=1");
}

TEST_F(Layouts, ThatCannotBeReadAreRefusedAsWhatTheyAre) {
    use_model("[5]", "sequence");
    const std::pair<const char *, const char *> cases[] = {
        {"1.bin", "raw events"}, {"1.aedat", "raw events"}, {"1.pt", "as torch.save writes"},
        {"1.wav", "sound"},      {"1.h5", "HDF5"},          {"1.xyz", "neither images nor NumPy"},
    };
    for (const auto &[name, text] : cases) {
        fs::remove_all(root);
        put(std::string("a/") + name, "PK\3\4 and so on");
        EXPECT_FAILS(open(root), SFIT_INVALID, text);
    }
    fs::remove_all(root);
    use_model("[1, 2, 2]");
    put("X_train.npy", npy("(3, 2, 2)", std::string(12, 1)));
    put("y_train.npy", npy("(3,)", "\1\2\3"));
    EXPECT_FAILS(open(root), SFIT_INVALID, "inputs and labels in separate NumPy files");
    EXPECT_FAILS(open(put("table.csv", "1,2")), SFIT_INVALID, "holds tables (.csv)");
    start_afresh({"train/n01/1.JPEG", "val/ILSVRC2012_val_00000001.JPEG"});
    EXPECT_FAILS(open(root), SFIT_INVALID, "ImageNet's validation images");
    need_labels = true;
    EXPECT_FAILS(open(root + "val"), SFIT_INVALID, "has no labels: these are ImageNet's");
}

// The fingerprints are those that release 0.1.0 gives, before and after a split.
TEST_F(Layouts, KeepTheirFingerprintsUnderTheRulesOfTheirTime) {
    struct Case {
        Strings images, others;
        const char *whole, *split;
        const char *difference; // under today's rules
    };
    const Case cases[] = {
        {{"a/1.jpg", "a/2.jpg", "b/1.jpg", "b/c/2.jpg"},
         {"a/Thumbs.db", "b/x.txt"},
         "e665f4b3",
         "5c269f5b",
         nullptr},
        {{"a/1.jpg", "a/2.jpg"},
         {"a/1.xml", "b/1.xml"},
         "26ce68e7",
         "ad0e33db",
         "left out as annotations: 2"},
        {{"training_set/a/1", "training_set/b/1", "test_set/a/1"},
         {},
         "580e01cf",
         "e3e694c9",
         "(test_set)"},
        {{"train/a.1", "train/b.1", "test1/1"}, {}, "65033055", "0507d5c6", "would refuse it"},
        {{"Pets/a/1", "Pets/b/1"}, {}, "c894014d", "ab3f8e55", "would refuse it"},
    };
    for (const Case &layout : cases) {
        start_afresh(layout.images);
        for (const std::string &name : layout.others) {
            put(name, "text");
        }
        for (rules = layout.difference ? 1 : SFIT_DATA_RULES_NEWEST; rules > 0; rules--) {
            ASSERT_OK(read(root));
            EXPECT_EQ(info().rules, rules);
            EXPECT_EQ(fingerprint().substr(0, 8), layout.whole);
            ASSERT_OK(sfit_dataset_split(dataset.get(), {0.4, 3, {}}, &error));
            EXPECT_EQ(fingerprint().substr(0, 8), layout.split);
            if (layout.difference) {
                EXPECT_THAT(warnings().at(0),
                            AllOf(HasSubstr("0.1.0"), HasSubstr(layout.difference)));
            } else {
                EXPECT_THAT(warnings(), ElementsAre());
            }
        }
    }
}

TEST_F(Layouts, UnderTheOldestRulesShardsAreJoinedAndAddedFormatsSkipped) {
    rules = SFIT_DATA_RULES_0_1_0;
    put_shards({"train", "test"});
    ASSERT_OK(read(root));
    EXPECT_EQ(info().train_samples, 4);
    EXPECT_THAT(warnings(), ElementsAre(HasSubstr("2 for validation (test.safetensors)")));

    start_afresh({"a/1", "b/1"});
    put("b/2.jpg", contents(fixture("more-images/lossy.webp")));
    ASSERT_OK(read(root));
    EXPECT_EQ(summary(), "a/1=0 b/1=1");
    EXPECT_THAT(warnings(), ElementsAre(HasSubstr("would not skip its WebP")));
    rules = SFIT_DATA_RULES_NEWEST + 1;
    EXPECT_FAILS(open(root), SFIT_UNSUPPORTED, "use a later one");
}

} // namespace
} // namespace data_test
