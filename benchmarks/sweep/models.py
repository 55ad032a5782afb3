"""The configs in the sweep: for each toolbox, its stack and a pattern for each family's config."""

from __future__ import annotations

STACKS = dict(
    mmdet='stable', mmseg='stable', mmpretrain='stable', mmyolo='legacy', mmrotate='legacy'
)

CONFIGS = dict(
    mmdet="""
        atss/atss_r50_fpn_1x autoassign/autoassign_r50 cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x
        centernet/centernet-update_r50-caffe condinst/condinst_r50 conditional_detr/conditional
        dab_detr/dab deformable_detr/deformable-detr_r50 detr/detr_r50_8xb2-150e
        dino/dino-4scale_r50_8xb2-12e dynamic_rcnn/dynamic faster_rcnn/faster-rcnn_r50_fpn_1x
        fcos/fcos_r50-caffe_fpn_gn-head_1x foveabox/fovea_r50_fpn_4xb4-1x
        free_anchor/freeanchor_r50 fsaf/fsaf_r50 gfl/gfl_r50_fpn_1x ghm/retinanet_r50
        libra_rcnn/libra-faster-rcnn_r50 mask2former/mask2former_r50_8xb2-lsj-50e_coco.
        mask_rcnn/mask-rcnn_r50_fpn_1x_coco ms_rcnn/ms-rcnn_r50_fpn_1x
        point_rend/point-rend_r50-caffe_fpn_ms-1x
        retinanet/retinanet_r50_fpn_1x rtmdet/rtmdet_tiny_8xb32 sabl/sabl-retinanet_r50_fpn_1x
        solov2/solov2_r50_fpn_1x sparse_rcnn/sparse-rcnn_r50_fpn_1x
        swin/retinanet_swin-t tood/tood_r50_fpn_1x yolact/yolact_r50_1xb8
        yolo/yolov3_mobilenetv2_8xb24-320 yolof/yolof_r50-c5_8xb8-1x yolox/yolox_tiny
    """,
    mmseg="""
        deeplabv3plus/deeplabv3plus_r50-d8_4xb4-80k_ade20k pspnet/pspnet_r50-d8_4xb4-80k_ade20k
        segformer/segformer_mit-b0_8xb2-160k_ade20k upernet/upernet_r50_4xb4-80k_ade20k
    """,
    mmpretrain="""
        convnext/convnext-tiny_32xb128_in1k mobilenet_v2/mobilenet-v2_8xb32
        resnet/resnet50_8xb32-mixup
    """,
    mmyolo="""
        rtmdet/rtmdet_tiny_syncbn yolov5/yolov5_n-v61_syncbn_fast
        yolov6/yolov6_n_syncbn_fast_8xb32-300e yolov7/yolov7_tiny_syncbn yolov8/yolov8_n_syncbn
        yolox/yolox_tiny_fast_8xb8-300e
    """,
    mmrotate="""
        oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x
        rotated_retinanet/rotated-retinanet-rbox-le90_r50_fpn_1x
    """,
)
